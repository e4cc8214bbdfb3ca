#include "trelliq/engine.hpp"

#include <algorithm>
#include <utility>

#include "api/engine_state.hpp"
#include "api/memory_plan.hpp"
#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "engine/paired_runner.hpp"
#include "engine/split_runner.hpp"
#include "engine/validation.hpp"
#include "media/tower.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

DraftSettings draft_settings(const Model::State& model, const EngineOptions& options) {
  if (options.max_drafts < 0 || options.max_drafts > kMaxDrafts) {
    throw ArgumentError(concat("max_drafts must be from 0 to ", kMaxDrafts, ", not ", options.max_drafts, "."));
  }
  using enum DraftSettings::Source;
  if (model.drafter == Drafter::kOff || options.max_drafts == 0) return {.bands = model.footprint.bands};
  return {.source = model.drafter == Drafter::kNgram ? kNgram : kModel,
          .max_depth = std::min(options.max_drafts, model.footprint.invariant_rows - 1),
          .adaptive = options.adaptive_drafts,
          .insists = model.drafter_was_named,
          .context = model.draft_model ? model.draft_model->max_context : INT_MAX,
          .bands = model.footprint.bands};
}

MediaRules media_rules(const Model::State& model) {
  if (!model.tower) return {};
  const VisionSpec& spec = model.tower->spec();
  return {model.program.embedding, model.program.longest_span, {spec.image_token, spec.video_token}};
}

/// Without the draft model.
std::unique_ptr<Runner> make_own_runner(const Cache::State& cache, const RunnerOptions& options) {
  const std::optional<Split>& split = cache.model->split;
  if (!split) return cache.stores.front()->make_runner(options);
  std::vector<std::unique_ptr<Runner>> runners;
  for (const auto& store : std::span(cache.stores).first(split->parts.size())) {
    runners.push_back(store->make_runner(options));
  }
  return join_runners(*split, std::move(runners), options.max_rows);
}

EngineLoop start_loop(Cache::State& cache, const EngineOptions& options) {
  const Model::State& model = *cache.model;
  const int chunk = options.chunk_tokens.value_or(cache.tokens());
  if (chunk < 1) throw ArgumentError(concat("chunk_tokens must be at least 1, not ", chunk, "."));
  DraftSettings drafting = draft_settings(model, options);
  const auto* draft = model.draft_model && drafting.max_depth > 0 ? &model.parts.back() : nullptr;
  int max_rows = std::min(chunk, options.deterministic ? model.footprint.invariant_rows : model.footprint.max_rows);
  if (draft != nullptr) max_rows = std::min(max_rows, draft->footprint.max_rows);
  SamplerTables tables(model.vocabulary, model.info.vocab_size, model.info.eos_tokens);

  const RunnerOptions runner_options = {std::max(max_rows, model.program.longest_span), tables.drawable};
  auto runner = make_own_runner(cache, runner_options);
  bool keeps_state = model.footprint.state > 0;
  if (draft != nullptr) {
    runner = pair_runners({std::move(runner), keeps_state, model.info.vocab_size},
                          {cache.stores.back()->make_runner(runner_options), draft->footprint.state > 0,
                           draft->program->result_width(), model.draft_model->max_context});
    keeps_state = cache.needs.state > 0;
  }
  const auto variant = [&model](int prompt_tokens) { return stretch_variant(model.program.ropes, prompt_tokens); };
  return {std::move(runner),
          {.pages = cache.pages.pages,
           .host_pages = cache.pages.host_pages,
           .max_rows = max_rows,
           .variant = variant,
           .restart_length = restart_length(model.program.ropes),
           .slots = cache.pages.slots,
           .keeps_state = keeps_state,
           .snapshots = keeps_state ? cache.pages.snapshots : 0,
           .end_tokens = model.info.eos_tokens,
           .drafting = std::move(drafting),
           .exact_outputs = options.deterministic ? std::min(model.footprint.invariant_rows, kMaxOutputs) : 0,
           .window = {.window = largest_window(model),
                      .sizes = {cache.pages.window_pages, cache.pages.host_window_pages},
                      .least_rows = std::max(kPageTokens, model.program.longest_span)}},
          std::move(tables)};
}

}  // namespace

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
  const MediaRules media = media_rules(model);
  std::vector<JobSettings> jobs;
  for (Request& request : requests) {
    const std::string name = requests.size() == 1 ? "the prompt" : concat("prompt ", jobs.size(), " of the batch");
    if (model.tower) model.tower->check_own(request.media);
    jobs.push_back(resolve_request(std::move(request), name, model.info, model.vocabulary, cache().context(), media));
  }
  std::vector<Generation> generations;
  for (auto& mailbox : state_->loop.add(std::move(jobs))) generations.push_back(Generation(std::move(mailbox)));
  return generations;
}

Generation Engine::State::submit(Request request, GivenDrafts drafts) {
  std::vector<JobSettings> jobs;
  jobs.push_back(
      resolve_request(std::move(request), "the prompt", model.info(), model.state_->vocabulary, cache.context()));
  jobs.front().given_drafts = std::move(drafts);
  return Generation(loop.add(std::move(jobs)).front());
}

Engine::State::Logits Engine::State::logits(std::span<const TokenId> tokens, int first, std::span<const Media> media,
                                            const std::function<void()>& while_waiting) {
  const int vocab_size = model.info().vocab_size;
  check_prompt(tokens, "the prompt", vocab_size, cache.context(), 0);
  if (model.state_->tower) model.state_->tower->check_own(media);
  MediaLayout layout(tokens, "the prompt", media, media_rules(*model.state_));
  const std::int64_t rows = std::ssize(tokens) - first;
  // Asking the system takes longer than computing a row.
  if (const std::int64_t bytes = rows * vocab_size * std::int64_t{sizeof(float)}; bytes > 64 * kMiB) {
    if (const std::int64_t free = free_host_memory(); bytes > free) {
      throw OutOfMemoryError(concat("The logits of ", rows, " tokens need ", format_bytes(bytes),
                                    " of host memory, but ", format_bytes(free), " is free. Ask for fewer tokens."));
    }
  }
  const auto values = std::make_shared<std::vector<float>>(rows * vocab_size);
  std::vector<JobSettings> jobs;
  jobs.push_back(
      {.prompt = {tokens.begin(), tokens.end()}, .media = std::move(layout), .first_wanted = first, .logits = values});
  const Event end = Generation(loop.add(std::move(jobs)).front()).finish(while_waiting);
  if (end.finish != FinishReason::kLength) throw Error("The engine was closed before the logits were computed.");
  return {std::move(*values), end.usage.cached_tokens};
}

std::vector<float> Engine::logits(std::span<const TokenId> tokens, std::span<const Media> media,
                                  const std::function<void()>& while_waiting) {
  return state_->logits(tokens, 0, media, while_waiting).values;
}

EngineStats Engine::stats() const { return state_->loop.stats(); }

int Engine::chunk_tokens() const { return state_->loop.max_rows(); }

const Model& Engine::model() const { return state_->model; }

const Cache& Engine::cache() const { return state_->cache; }

}  // namespace trelliq
