#include "models/families/families.hpp"

namespace trelliq::families {

ModelSpec phi3(const Config& config) {
  ModelSpec model =
      llama_with(config, {.max_positions = 4096,
                          .eps = 1e-5,
                          .rope = {.rotated_share = 1, .original_positions = 4096, .yarn_is_longrope = true}});
  use_windows(model, config, all_from(0), kMaxContext);
  for (LayerSpec& layer : model.layers) {
    layer.attention().fused = "self_attn.qkv_proj";
    layer.attention().rope.value().restarts = true;
    layer.mlp().fused = "mlp.gate_up_proj";
  }
  return model;
}

}  // namespace trelliq::families
