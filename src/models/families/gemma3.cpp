#include <cmath>

#include "core/text.hpp"
#include "models/families/families.hpp"

namespace trelliq::families {
namespace {

/// An image's tokens must share a step.
constexpr int kMaxImageTokens = 1024;

void use_local_layers(ModelSpec& model, const Config& config) {
  const std::vector<std::string> types = read_layer_types(config, model.layers.size(), "sliding_attention");
  const int pattern = types.empty() ? config.count("sliding_window_pattern", kMaxLayers, 6) : 0;
  const int window = read_window(model, config);
  const RopeSpec rope = read_rope(config, {.layer_type = "sliding_attention", .theta_key = "rope_local_base_freq"},
                                  model.layers.front().attention().shape.head_dim,
                                  config.count("max_position_embeddings", kMaxContext, model.max_context))
                            .rope;
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    if (types.empty() ? (i + 1) % pattern == 0 : types[i] == "full_attention") continue;
    model.layers[i].attention().shape.window = window;
    model.layers[i].attention().rope = rope;
  }
}

}  // namespace

ModelSpec gemma3(const Config& config) {
  const Config text = text_config(config);
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (text.has(key)) text.fail(key, "must be null, as soft caps are not supported");
  }
  if (text.get("use_bidirectional_attention", false)) {
    text.fail("use_bidirectional_attention", "must be false, as only models that write text are supported");
  }
  ModelSpec model = llama_with(text, {.max_positions = 131072,
                                      .kv_heads = 4,
                                      .head_dim = 256,
                                      .mlp_width = 9216,
                                      .rope = {.theta = 1e6, .layer_type = "full_attention"},
                                      .vocab_size = 262208,
                                      .hidden_size = 2304,
                                      .heads = 8,
                                      .layers = 26,
                                      .activation_key = "hidden_activation",
                                      .activation = "gelu_pytorch_tanh"});
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden_size));
  const auto scale = static_cast<float>(1 / std::sqrt(text.positive("query_pre_attn_scalar", 256)));
  const float eps = model.final_norm.eps;
  for (LayerSpec& layer : model.layers) {
    layer.attention().shape.scale = scale;
    layer.mixer->output_norm = {"post_attention_layernorm", eps};
    layer.feed_forward->norm = {"pre_feedforward_layernorm", eps};
    layer.feed_forward->output_norm = {"post_feedforward_layernorm", eps};
  }
  add_qk_norms(model);
  add_one_to_norms(model);
  use_local_layers(model, text);
  allow_wrapper(model, config, /*tied=*/true);
  return model;
}

// SigLIP.
TowerSpec gemma3_tower(const Config& config, const ModelSpec& model) {
  const Config vision = config.section("vision_config");
  require_tower_type(vision, "siglip_vision_model");
  TowerSpec tower =
      tower_with(vision, model, {.blocks = 12, .width = 768, .heads = 12, .mlp_width = 3072, .patch_side = 16});
  tower.vision.style = PictureStyle::kGemma3;
  tower.vision.image_token = read_placeholder(config, model, "image", 262144);
  tower.vision.bidirectional = true;
  PatchLayout& layout = tower.vision.patches;
  const int tokens = read_square(config, "mm_tokens_per_image", kMaxImageTokens, 256);
  const int pixels = vision.count("image_size", static_cast<int>(std::sqrt(kMaxPatches)) * layout.side, 224);
  if (pixels % (tokens * layout.side) != 0) {
    vision.fail("image_size", concat("is ", pixels, ", but must give each of ", tokens,
                                     " tokens a side whole patches of ", layout.side));
  }
  layout.fixed = pixels / layout.side;
  layout.merge = layout.fixed / tokens;

  const auto eps = static_cast<float>(vision.positive("layer_norm_eps", 1e-6));
  tower.patch_embedding = "embeddings.patch_embedding";
  tower.start = {step::Positions{"embeddings.position_embedding", layout.fixed}};
  tower.block_prefix = "encoder.layers.";
  TowerBlockSpec& block = tower.block;
  block.attention_norm = {{"layer_norm1", eps}, true};
  block.attention = "self_attn";
  block.attention_output = "out_proj";
  block.mlp_norm = {{"layer_norm2", eps}, true};
  block.mlp = {"", "mlp.fc1", "mlp.fc2", block.mlp.width, block.mlp.activation};
  tower.end = {step::Norm{{"post_layernorm", eps}, true}};
  tower.projector = "multi_modal_projector";
  tower.projection = {step::Join{op::Join::As::kMean}, step::Norm{{"mm_soft_emb_norm", eps, true}},
                      step::Linear{"mm_input_projection", model.hidden_size, true}};
  return tower;
}

}  // namespace trelliq::families
