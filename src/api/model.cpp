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
std::shared_ptr<Model::State> prepare(const Checkpoint& checkpoint) {
  const ModelSpec spec = read_model_spec(checkpoint.config);
  auto state = std::make_shared<Model::State>();
  state->program = lower(spec, checkpoint);
  state->info = describe(checkpoint, spec, state->program);
  return state;
}

void load_weights(Model::State& state, const ModelOptions& options) {
  state.backend = open_backend(options.device);
  state.footprint = state.backend->footprint(state.program);
  plan_context(state, options.planned_context);
  state.weights = state.backend->load(state.program, options.progress);
}

}  // namespace

void check_config(const std::filesystem::path& file) {
  const Config config = Config::read(file);
  check_quantization_method(config, quote(file.parent_path().string()));
  read_model_spec(config);
}

ModelInfo inspect(const std::filesystem::path& folder) { return prepare(Checkpoint::open(folder))->info; }

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& folder, const ModelOptions& options) {
  const auto state = prepare(Checkpoint::open(folder));
  // Parsing a large tokenizer takes a good part of the time that the weights do.
  auto vocabulary =
      std::async(std::launch::async | std::launch::deferred, Vocabulary::read, folder, state->info.vocab_size);
  load_weights(*state, options);
  state->vocabulary = vocabulary.get();
  std::vector<TokenId>& eos_tokens = state->info.eos_tokens;
  if (const auto eos = state->vocabulary.eos; eos && std::ranges::count(eos_tokens, *eos) == 0)
    eos_tokens.push_back(*eos);
  return Model(state);
}

Model Model::synthesize(const SyntheticModel& model, const ModelOptions& options) {
  const auto state = prepare(synthetic_checkpoint(model));
  load_weights(*state, options);
  return Model(state);
}

const ModelInfo& Model::info() const { return state_->info; }

std::string Model::device() const { return state_->backend->name(); }

std::string Model::device_description() const { return state_->backend->description(); }

}  // namespace trelliq
