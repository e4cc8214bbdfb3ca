#include "models/families/families.hpp"

namespace trelliq::families {

ModelSpec qwen3_next(const Config& config) {
  const Defaults defaults = {
      .max_positions = 32768, .kv_heads = 2, .head_dim = 256, .mlp_width = 5632, .rope = {.rotated_share = 0.25}};
  ModelSpec model = hybrid_with(config, defaults, /*by_key_head=*/true);
  use_sparse_layers(model, config, {.routing = {512, 10}, .width = 512, .shared_width = 512});
  return model;
}

}  // namespace trelliq::families
