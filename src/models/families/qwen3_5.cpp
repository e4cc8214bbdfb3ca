#include "models/families/families.hpp"

namespace trelliq::families {
namespace {

ModelSpec qwen3_5_with(const Config& config, int kv_heads) {
  const Defaults defaults = {.max_positions = 32768,
                             .kv_heads = kv_heads,
                             .head_dim = 256,
                             .mlp_width = 12288,
                             .rope = {.rotated_share = 0.25, .sections = {11, 11, 10}}};
  ModelSpec model = hybrid_with(text_config(config), defaults, /*by_key_head=*/false);
  allow_wrapper(model, config);
  return model;
}

}  // namespace

ModelSpec qwen3_5(const Config& config) { return qwen3_5_with(config, 4); }

ModelSpec qwen3_5_moe(const Config& config) {
  ModelSpec model = qwen3_5_with(config, 2);
  use_experts(model,
              read_experts(text_config(config), model, {.routing = {256, 8}, .width = 512, .shared_width = 512}));
  return model;
}

// Its config may list deepstack_visual_indexes, which the family ignores.
TowerSpec qwen3_5_tower(const Config& config, const ModelSpec& model) {
  return qwen3_tower_with(config, model, 248056);
}

}  // namespace trelliq::families
