#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

#include "core/text.hpp"
#include "models/families/families.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

struct Family {
  std::string_view architecture;
  std::string_view model_type;
  ModelSpec (*read)(const Config&);
  TowerSpec (*read_tower)(const Config&, const ModelSpec&) = nullptr;
};

constexpr std::array kFamilies = {
    Family{"Gemma3ForCausalLM", "gemma3_text", families::gemma3},
    Family{"Gemma3ForConditionalGeneration", "gemma3", families::gemma3, families::gemma3_tower},
    Family{"LlamaForCausalLM", "llama", families::llama},
    Family{"Ministral3ForCausalLM", "ministral3", families::ministral3},
    Family{"MistralForCausalLM", "mistral", families::mistral},
    Family{"Mistral3ForConditionalGeneration", "mistral3", families::mistral3, families::mistral3_tower},
    Family{"MixtralForCausalLM", "mixtral", families::mixtral},
    Family{"Qwen2ForCausalLM", "qwen2", families::qwen2},
    Family{"Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", families::qwen2_5_vl, families::qwen2_5_vl_tower},
    Family{"Qwen3ForCausalLM", "qwen3", families::qwen3},
    Family{"Qwen3MoeForCausalLM", "qwen3_moe", families::qwen3_moe},
    Family{"Qwen3NextForCausalLM", "qwen3_next", families::qwen3_next},
    Family{"Qwen3VLForConditionalGeneration", "qwen3_vl", families::qwen3_vl, families::qwen3_vl_tower},
    Family{"Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", families::qwen3_vl_moe, families::qwen3_vl_tower},
    Family{"Qwen3_5ForCausalLM", "qwen3_5_text", families::qwen3_5},
    Family{"Qwen3_5ForConditionalGeneration", "qwen3_5", families::qwen3_5, families::qwen3_5_tower},
    Family{"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", families::qwen3_5_moe},
    Family{"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", families::qwen3_5_moe, families::qwen3_5_tower},
};

/// Early conversions spell it LLaMAForCausalLM.
bool same_letters(std::string_view a, std::string_view b) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

/// Text runs whatever is wrong with the tower's settings.
void add_tower(ModelSpec& model, const Family& family, const Config& config) {
  try {
    if (!config.has("vision_config")) config.fail("vision_config", "is missing");
    model.tower = std::make_shared<TowerSpec>(family.read_tower(config, model));
    model.vision = model.tower->vision;
  } catch (const CheckpointError& error) {
    model.tower_problem = error.what();
  }
}

}  // namespace

Config text_config(const Config& config) { return config.has("text_config") ? config.section("text_config") : config; }

ModelSpec read_model_spec(const Config& config) {
  // The class comes first: a reward model has its base model's type, but no language head.
  const auto architectures = config.get<std::vector<std::string>>("architectures", {});
  if (architectures.empty() && !config.has("model_type")) config.fail("architectures", "is missing");
  const std::string name = architectures.empty() ? config.require<std::string>("model_type") : architectures.front();
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (same_letters(name, family.architecture) || name == family.model_type) {
      ModelSpec model = family.read(config);
      model.architecture = family.architecture;
      if (family.read_tower != nullptr) add_tower(model, family, config);
      return model;
    }
    known.emplace_back(family.architecture);
  }
  throw CheckpointError(concat(config.label(), " names the architecture ", quote(name),
                               ", which is not supported. Use a model of one of these families: ", join(known), "."));
}

}  // namespace trelliq
