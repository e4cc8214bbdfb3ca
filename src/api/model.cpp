#include "trelliq/model.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "api/drafter.hpp"
#include "api/memory_plan.hpp"
#include "api/model_info.hpp"
#include "api/state.hpp"
#include "core/text.hpp"
#include "models/synthetic.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// An MTP layer that nobody asked for isn't worth a default context that is shorter than this.
constexpr int kLeastContextWithMtp = 8192;

/// Checks everything that can be checked without a device.
std::shared_ptr<Model::State> prepare(const Checkpoint& checkpoint, const ModelOptions& options) {
  const ModelSpec spec = read_model_spec(checkpoint.config);
  auto state = std::make_shared<Model::State>();
  state->drafter = choose_drafter(options, has_mtp(spec, checkpoint));
  state->drafter_was_named = options.drafter != Drafter::kAuto || state->drafter == Drafter::kModel;
  state->program = lower(spec, checkpoint, {.mtp = state->drafter == Drafter::kMtp});
  state->info = describe(checkpoint, spec, state->program, CacheFormat::parse(options.planned_cache.type));
  return state;
}

/// Opens the device, and checks that the model will fit on it. Returns the tokens that its cache will hold.
int plan(Model::State& state, const ModelOptions& options, std::int64_t tokenizer_file_bytes) {
  state.backend = open_backend(options.device);
  state.footprint = state.backend->footprint(state.program);
  if (state.draft_model) state.draft_model->footprint = state.backend->footprint(state.draft_model->program);
  // Buffers and rounding; and a tokenizer, parsed here and by the caller, takes many times the size of its file.
  const std::int64_t loading_bytes = 32 * kMiB + (state.backend->name() == "cpu" ? 40 * tokenizer_file_bytes : 0);
  return plan_cache(state, options.planned_cache, loading_bytes).tokens;
}

bool fits_with_mtp(Model::State& state, const ModelOptions& options, std::int64_t tokenizer_file_bytes) {
  try {
    const int tokens = plan(state, options, tokenizer_file_bytes);
    return options.planned_cache.context || options.planned_cache.tokens ||
           tokens >= std::min(state.info.max_context, kLeastContextWithMtp);
  } catch (const OutOfMemoryError&) {
    return false;
  }
}

void load_weights(Model::State& state, const Progress& progress) {
  if (!state.draft_model) {
    state.weights = state.backend->load(state.program, progress);
    return;
  }
  // The two loads report as one.
  const std::int64_t own = state.program.weight_bytes();
  const std::int64_t all = own + state.draft_model->program.weight_bytes();
  const auto between = [&](std::int64_t first, std::int64_t last) -> Progress {
    return [=, &progress](std::int64_t done, std::int64_t total) {
      if (progress) progress(done == total ? last : std::min(first + done, last), all);
    };
  };
  state.weights = state.backend->load(state.program, between(0, own));
  state.draft_model->weights = state.backend->load(state.draft_model->program, between(own, all));
}

void adopt_vocabulary(Model::State& state, Vocabulary vocabulary) {
  std::vector<TokenId>& eos_tokens = state.info.eos_tokens;
  if (vocabulary.eos && std::ranges::count(eos_tokens, *vocabulary.eos) == 0) eos_tokens.push_back(*vocabulary.eos);
  state.vocabulary = std::move(vocabulary);
}

/// `folder` is empty for a synthetic model, which has no tokenizer.
std::shared_ptr<Model::State> load_state(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                                         ModelOptions options) {
  auto state = prepare(checkpoint, options);
  const auto read_vocabulary = [&folder, size = state->info.vocab_size] {
    return folder.empty() ? Vocabulary() : Vocabulary::read(folder, size);
  };
  if (state->drafter == Drafter::kModel) {
    adopt_vocabulary(*state, read_vocabulary());
    state->draft_model = prepare_draft_model(options.draft_model, *state);
  }

  std::error_code no_tokenizer;
  const auto file_bytes = static_cast<std::int64_t>(file_size(folder / "tokenizer.json", no_tokenizer));
  const std::int64_t tokenizer_bytes = no_tokenizer || folder.empty() ? 0 : file_bytes;
  if (state->drafter != Drafter::kMtp || state->drafter_was_named) {
    plan(*state, options, tokenizer_bytes);
  } else if (!fits_with_mtp(*state, options, tokenizer_bytes)) {
    options.drafter = Drafter::kOff;
    state = prepare(checkpoint, options);
    plan(*state, options, tokenizer_bytes);
  }

  // Parsing a large tokenizer takes a good part of the time that the weights do.
  std::future<Vocabulary> vocabulary;
  if (!state->draft_model) vocabulary = std::async(std::launch::async | std::launch::deferred, read_vocabulary);
  load_weights(*state, options.progress);
  if (vocabulary.valid()) adopt_vocabulary(*state, vocabulary.get());
  return state;
}

}  // namespace

void check_config(const std::filesystem::path& file) {
  const Config config = Config::read(file);
  check_quantization_method(config, quote(file.parent_path().string()));
  read_model_spec(config);
}

ModelInfo inspect(const std::filesystem::path& folder, const std::string& cache_type) {
  const auto state = prepare(Checkpoint::open(folder), {.planned_cache = {.type = cache_type}});
  adopt_vocabulary(*state, Vocabulary::read(folder, state->info.vocab_size));
  return state->info;
}

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& folder, const ModelOptions& options) {
  return Model(load_state(Checkpoint::open(folder), folder, options));
}

Model Model::synthesize(const SyntheticModel& model, const ModelOptions& options) {
  return Model(load_state(synthetic_checkpoint(model), {}, options));
}

const ModelInfo& Model::info() const { return state_->info; }

Drafter Model::drafter() const { return state_->drafter; }

std::string Model::device() const { return state_->backend->name(); }

std::string Model::device_description() const { return state_->backend->description(); }

}  // namespace trelliq
