#include "models/families/families.hpp"

namespace trelliq::families {

void add_qk_norms(ModelSpec& model) {
  for (LayerSpec& layer : model.layers) {
    layer.attention().q_norm = NormSpec{"self_attn.q_norm", model.final_norm.eps};
    layer.attention().k_norm = NormSpec{"self_attn.k_norm", model.final_norm.eps};
  }
}

void add_one_to_norms(ModelSpec& model) {
  model.final_norm.plus_one = true;
  for (LayerSpec& layer : model.layers) {
    AttentionSpec& attention = layer.attention();
    for (auto* norm : {&layer.mixer->norm, &layer.mixer->output_norm, &layer.feed_forward->norm,
                       &layer.feed_forward->output_norm, &attention.q_norm, &attention.k_norm}) {
      if (*norm) (*norm)->plus_one = true;
    }
  }
}

ModelSpec qwen3(const Config& config) {
  ModelSpec model = qwen2_with(config, {.max_positions = 32768, .kv_heads = 32, .head_dim = 128});
  add_qk_norms(model);
  return model;
}

}  // namespace trelliq::families
