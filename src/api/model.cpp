#include "trelliq/model.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "api/memory_plan.hpp"
#include "api/model_info.hpp"
#include "api/state.hpp"
#include "core/text.hpp"
#include "models/synthetic.hpp"

namespace trelliq {
namespace {

/// Checks everything that can be checked without a device.
std::shared_ptr<Model::State> prepare(const Checkpoint& checkpoint, const std::string& cache_type) {
  const ModelSpec spec = read_model_spec(checkpoint.config);
  auto state = std::make_shared<Model::State>();
  state->program = lower(spec, checkpoint);
  state->info = describe(checkpoint, spec, state->program, CacheFormat::parse(cache_type));
  return state;
}

/// Opens the device, and checks that the model will fit on it.
void plan(Model::State& state, const ModelOptions& options, std::int64_t tokenizer_file_bytes) {
  state.backend = open_backend(options.device);
  state.footprint = state.backend->footprint(state.program);
  // Buffers and rounding; and a tokenizer, parsed here and by the caller, takes many times the size of its file.
  const std::int64_t loading_bytes = 32 * kMiB + (state.backend->name() == "cpu" ? 40 * tokenizer_file_bytes : 0);
  plan_tokens(state, options.planned_cache, loading_bytes);
  plan_host_pages(state, options.planned_cache);
}

void adopt_vocabulary(Model::State& state, Vocabulary vocabulary) {
  std::vector<TokenId>& eos_tokens = state.info.eos_tokens;
  if (vocabulary.eos && std::ranges::count(eos_tokens, *vocabulary.eos) == 0) eos_tokens.push_back(*vocabulary.eos);
  state.vocabulary = std::move(vocabulary);
}

}  // namespace

void check_config(const std::filesystem::path& file) {
  const Config config = Config::read(file);
  check_quantization_method(config, quote(file.parent_path().string()));
  read_model_spec(config);
}

ModelInfo inspect(const std::filesystem::path& folder, const std::string& cache_type) {
  const auto state = prepare(Checkpoint::open(folder), cache_type);
  adopt_vocabulary(*state, Vocabulary::read(folder, state->info.vocab_size));
  return state->info;
}

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& folder, const ModelOptions& options) {
  const auto state = prepare(Checkpoint::open(folder), options.planned_cache.type);
  std::error_code no_tokenizer;
  const auto tokenizer_bytes = static_cast<std::int64_t>(file_size(folder / "tokenizer.json", no_tokenizer));
  plan(*state, options, no_tokenizer ? 0 : tokenizer_bytes);
  // Parsing a large tokenizer takes a good part of the time that the weights do.
  auto vocabulary =
      std::async(std::launch::async | std::launch::deferred, Vocabulary::read, folder, state->info.vocab_size);
  state->weights = state->backend->load(state->program, options.progress);
  adopt_vocabulary(*state, vocabulary.get());
  return Model(state);
}

Model Model::synthesize(const SyntheticModel& model, const ModelOptions& options) {
  const auto state = prepare(synthetic_checkpoint(model), options.planned_cache.type);
  plan(*state, options, 0);
  state->weights = state->backend->load(state->program, options.progress);
  return Model(state);
}

const ModelInfo& Model::info() const { return state_->info; }

std::string Model::device() const { return state_->backend->name(); }

std::string Model::device_description() const { return state_->backend->description(); }

}  // namespace trelliq
