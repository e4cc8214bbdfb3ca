#include "trelliq/engine.hpp"

#include <algorithm>
#include <utility>

#include "api/state.hpp"
#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "engine/engine_loop.hpp"
#include "engine/validation.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// Keeps other engines off a cache.
class CacheClaim {
 public:
  explicit CacheClaim(Cache::State& cache) : cache_(cache) {
    if (cache.in_use.exchange(true)) throw ArgumentError("This cache serves another engine. Make one for each engine.");
  }
  CacheClaim(const CacheClaim&) = delete;
  CacheClaim& operator=(const CacheClaim&) = delete;
  ~CacheClaim() { cache_.in_use = false; }

 private:
  Cache::State& cache_;
};

EngineLoop start_loop(Cache::State& cache, const EngineOptions& options) {
  const Model::State& model = *cache.model;
  const int chunk = options.chunk_tokens.value_or(cache.context);
  if (chunk < 1) throw ArgumentError(concat("chunk_tokens must be at least 1, not ", chunk, "."));
  const int max_rows = std::min(chunk, model.footprint.max_rows);
  const int vocab_size = model.info.vocab_size;
  // Rows of the head beyond the tokenizer are padding, whose logits could win.
  const int drawable = model.vocabulary.pieces.empty() ? vocab_size : static_cast<int>(model.vocabulary.pieces.size());
  return {cache.store->make_runner({max_rows, drawable}), {cache.pages, max_rows, vocab_size}, model.vocabulary};
}

}  // namespace

struct Engine::State {
  Model model;
  Cache cache;
  CacheClaim claim;
  EngineLoop loop;
};

Engine::Engine(const Model& model, const Cache& cache, const EngineOptions& options) {
  if (cache.state_->model != model.state_)
    throw ArgumentError("This cache was made for another model. Make a new one.");
  // NOLINTNEXTLINE(modernize-make-unique): the members can't be moved.
  state_.reset(new State{model, cache, CacheClaim(*cache.state_), start_loop(*cache.state_, options)});
}

Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

Generation Engine::submit(Request request) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  return std::move(submit(std::move(requests)).front());
}

std::vector<Generation> Engine::submit(std::vector<Request> requests) {
  const Model::State& model = *state_->model.state_;
  std::vector<Job> jobs;
  std::vector<Generation> generations;
  for (Request& request : requests) {
    const std::string name = requests.size() == 1 ? "the prompt" : concat("prompt ", jobs.size(), " of the batch");
    JobSettings settings = resolve_request(request, name, model.info, model.vocabulary, cache().context());
    const auto mailbox = state_->loop.make_mailbox();
    jobs.emplace_back(std::move(request.prompt), std::move(settings), mailbox);
    generations.push_back(Generation(mailbox));
  }
  state_->loop.add(std::move(jobs));
  return generations;
}

std::vector<float> Engine::logits(std::span<const TokenId> tokens, const std::function<void()>& while_waiting) {
  const int vocab_size = model().info().vocab_size;
  check_prompt(tokens, "the prompt", vocab_size, cache().context(), 0);
  const std::int64_t count = std::ssize(tokens) * vocab_size;
  if (const std::int64_t bytes = count * std::int64_t{sizeof(float)}, free = free_host_memory(); bytes > free) {
    throw OutOfMemoryError(concat("The logits of ", tokens.size(), " tokens need ", format_bytes(bytes),
                                  " of host memory, but ", format_bytes(free), " is free. Ask for fewer tokens."));
  }
  const auto logits = std::make_shared<std::vector<float>>(count);
  const auto mailbox = state_->loop.make_mailbox();
  Generation generation(mailbox);
  std::vector<Job> jobs;
  jobs.emplace_back(std::vector(tokens.begin(), tokens.end()), JobSettings{.logits = logits}, mailbox);
  state_->loop.add(std::move(jobs));
  if (generation.finish(while_waiting).finish != FinishReason::kLength) {
    throw Error("The engine was closed before the logits were computed.");
  }
  return std::move(*logits);
}

const Model& Engine::model() const { return state_->model; }

const Cache& Engine::cache() const { return state_->cache; }

}  // namespace trelliq
