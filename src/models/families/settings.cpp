// Reading the settings that many families have.

#include "models/families/settings.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::families {

int read_head_size(const Config& config, std::string_view key, int most, int fallback) {
  const int size = config.count(key, most, fallback);
  if (size % 4 != 0) config.fail(key, concat("must be a multiple of 4, not ", size));
  return size;
}

int read_kv_heads(const Config& config, std::string_view key, int heads, int fallback) {
  const int count = config.count(key, kMaxHeads, fallback);
  if (heads % count != 0) config.fail(key, concat("is ", count, ", which doesn't divide ", heads, " heads"));
  return count;
}

Activation read_activation(const Config& config, std::string_view key, const char* fallback) {
  const auto name = config.get<std::string>(key, fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGeluErf;
  if (name == "relu2") return Activation::kSquaredRelu;
  config.fail(key, concat("is ", quote(name), ", but must be silu, gelu, gelu_pytorch_tanh or relu2"));
}

float read_cap(const Config& config, std::string_view key, std::optional<double> fallback) {
  if (config.is_null(key) || (!config.has(key) && !fallback)) return 0;
  return static_cast<float>(config.positive(key, fallback));
}

QueryGrowth read_growth(const Config& config, const RopeDefaults& defaults) {
  const Config rope = rope_parameters(config, defaults);
  if (rope.get("llama_4_scaling_beta", 0.0) == 0) return {};
  return {static_cast<float>(rope.positive("llama_4_scaling_beta")),
          rope.count("original_max_position_embeddings", kMaxContext)};
}

std::string read_choice(const Config& config, std::string_view key, const std::vector<std::string>& allowed) {
  std::string choice = config.get(key, allowed.front());
  if (std::ranges::count(allowed, choice) > 0) return choice;
  config.fail(key, concat("is ", quote(choice), ", but must be ", allowed.size() > 1 ? "one of " : "", join(allowed)),
              "Use a model that has that");
}

void refuse_if(const Config& config, std::string_view key, bool set, std::string_view instead) {
  if (set) config.fail(key, "asks for a variant of this family that is not supported", concat("Use ", instead));
}

void allow_wrapper(ModelSpec& model, const Config& config, bool tied) {
  // As published, and as one version of transformers or another saves it.
  model.roots = {"model.language_model.",
                 "language_model.model.",
                 "model.",
                 "language_model.",
                 "model.language_model.model.",
                 "model.language_model.language_model.",
                 "model.language_model.language_model.language_model."};
  model.tied_head = model.tied_head || config.get("tie_word_embeddings", tied);
}

}  // namespace trelliq::families
