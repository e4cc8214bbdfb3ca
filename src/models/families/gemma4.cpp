#include <cstdlib>
#include <utility>

#include "models/families/families.hpp"

namespace trelliq::families {
namespace {

constexpr std::string_view kGemma4Rope = R"({"sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})";

constexpr std::string_view kLargerSizes = "a size other than E2B and E4B";

/// Newer configs list the layers that differ. Older ones have keys for those with full attention.
void read_layer_shape(AttentionShape& shape, const Config& config, int layer, bool full) {
  constexpr const char* kKey = "per_layer_config";
  if (!config.has(kKey) && full) {
    shape.head_dim = read_head_size(config, "global_head_dim", kMaxHeadDim, 512);
    if (!config.get("attention_k_eq_v", false)) return;
    shape.kv_heads = read_kv_heads(config, "num_global_key_value_heads", shape.heads, shape.kv_heads);
  }
  for (const std::string& number : config.section(kKey).keys()) {
    if (number.empty() || number.find_first_not_of("0123456789") != std::string::npos)
      config.fail(kKey, "must have layers' numbers for keys");
    if (std::strtol(number.c_str(), nullptr, 10) != layer) continue;
    const Config own = config.section(kKey).section(number);
    for (const std::string& key : own.keys()) refuse_if(own, key, key != "head_dim" && key != "num_key_value_heads");
    shape.head_dim = read_head_size(own, "head_dim", kMaxHeadDim, shape.head_dim);
    shape.kv_heads = read_kv_heads(own, "num_key_value_heads", shape.heads, shape.kv_heads);
  }
}

void add_experts_beside_mlps(ModelSpec& model, const Config& config) {
  ExpertsSpec experts =
      read_experts(config, model, {.routing = {}, .width = config.count("moe_intermediate_size", kMaxWidth)});
  experts.modules = {""};
  experts.router = "router.proj";
  experts.gains = "router.per_expert_scale";
  const float eps = model.final_norm.eps;
  for (LayerSpec& layer : model.layers) {
    layer.feed_forward->block =
        MlpAndExpertsSpec{.mlp_norm = std::exchange(layer.feed_forward->norm, {}).value(),
                          .mlp = layer.mlp(),
                          .mlp_output_norm = {"post_feedforward_layernorm_1", eps},
                          .router_norm = {.tensor = "router.scale", .eps = eps, .gain = 1 / model.embedding_scale},
                          .experts_norm = {"pre_feedforward_layernorm_2", eps},
                          .experts = experts,
                          .experts_output_norm = {"post_feedforward_layernorm_2", eps}};
  }
}

ModelSpec gemma4_with(const Config& config, int max_positions, int usual_window) {
  const Config text = text_config(config);
  refuse_if(text, "num_kv_shared_layers", text.get("num_kv_shared_layers", 0) != 0, kLargerSizes);
  read_choice(text, "use_bidirectional_attention", {"vision"});
  const RopeDefaults rope = {.parameters = kGemma4Rope, .layer_type = "full_attention"};
  ModelSpec model =
      gemma_with(text, {.max_positions = max_positions, .rope = rope, .vocab_size = 262144, .layers = 30});
  add_qk_norms(model);
  std::vector<bool> sliding = use_windows(model, text, all_but_every(6), usual_window);
  // transformers gives the last layer full attention, whatever the config says.
  sliding.back() = false;
  model.layers.back().attention().shape.window = kMaxContext;
  const int positions = text.count("max_position_embeddings", kMaxContext, max_positions);
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    model.layers[i].scale = "layer_scalar";
    AttentionSpec& attention = model.layers[i].attention();
    read_layer_shape(attention.shape, text, i, !sliding[i]);
    attention.shape.scale = 1;
    attention.v_norm = NormSpec{"", model.final_norm.eps};
    if (sliding[i]) continue;
    attention.rope = read_rope(text, rope, attention.shape.head_dim, positions).rope;
    attention.causal = true;
    if (text.get("attention_k_eq_v", false)) attention.v = attention.k;
  }
  use_window_rope(model, text, sliding, rope);
  if (text.get("enable_moe_block", false)) add_experts_beside_mlps(model, text);
  model.logit_cap = read_cap(text, "final_logit_softcapping");
  allow_wrapper(model, config, /*tied=*/true);
  return model;
}

}  // namespace

ModelSpec gemma4(const Config& config) {
  const Config text = text_config(config);
  constexpr const char* kKey = "hidden_size_per_layer_input";
  refuse_if(text, kKey, !text.is_null(kKey) && text.get(kKey, 256) != 0, kLargerSizes);
  return gemma4_with(config, 131072, 512);
}

ModelSpec gemma4_unified(const Config& config) {
  ModelSpec model = gemma4_with(config, 262144, 1024);
  // Here transformers lets an image's tokens see each other in all layers.
  for (LayerSpec& layer : model.layers) layer.attention().causal = false;
  return model;
}

}  // namespace trelliq::families
