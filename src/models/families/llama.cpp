#include <cmath>

#include "core/text.hpp"
#include "models/families/families.hpp"

namespace trelliq::families {
namespace {

AttentionShape read_attention_shape(const Config& config, const Defaults& defaults, int hidden_size) {
  AttentionShape shape;
  shape.heads = config.count("num_attention_heads", kMaxHeads, defaults.heads);
  const int kv_heads = config.is_null("num_key_value_heads") ? shape.heads : defaults.kv_heads.value_or(shape.heads);
  shape.kv_heads = config.count("num_key_value_heads", kMaxHeads, kv_heads);
  if (shape.heads % shape.kv_heads != 0) {
    config.fail("num_key_value_heads", concat("is ", shape.kv_heads, ", which doesn't divide ", shape.heads, " heads"));
  }
  shape.head_dim =
      read_head_size(config, "head_dim", kMaxHeadDim, defaults.head_dim.value_or(hidden_size / shape.heads));
  shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  return shape;
}

}  // namespace

Activation read_activation(const Config& config, std::string_view key, const char* fallback, bool in_tower) {
  const auto name = config.get<std::string>(key, fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name == "gelu" && in_tower) return Activation::kGeluErf;
  config.fail(key, concat("is ", quote(name), ", but must be silu", in_tower ? ", gelu" : "", " or gelu_pytorch_tanh"));
}

int read_head_size(const Config& config, std::string_view key, int most, int fallback) {
  const int size = config.count(key, most, fallback);
  if (size % 4 != 0) config.fail(key, concat("must be a multiple of 4, not ", size));
  return size;
}

std::vector<std::string> read_layer_types(const Config& config, std::size_t layers) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != layers) {
    config.fail("layer_types", concat("has ", types->size(), " items for ", layers, " layers"));
  }
  return types.value_or(std::vector<std::string>());
}

std::vector<std::string> read_layer_types(const Config& config, std::size_t layers, std::string_view other) {
  std::vector<std::string> types = read_layer_types(config, layers);
  for (const std::string& type : types) {
    if (type == other || type == "full_attention") continue;
    config.fail("layer_types", concat("has ", quote(type), ", but must have only ", other, " and full_attention"));
  }
  return types;
}

ModelSpec llama_with(const Config& config, const Defaults& defaults) {
  ModelSpec model;
  model.hidden_size = config.count("hidden_size", kMaxWidth, defaults.hidden_size);
  model.vocab_size = config.count("vocab_size", kMaxVocabulary, defaults.vocab_size);
  model.tied_head = config.get("tie_word_embeddings", false);
  const auto eps = static_cast<float>(config.positive("rms_norm_eps", defaults.eps));
  model.final_norm = {"norm", eps};

  AttentionSpec attention;
  attention.shape = read_attention_shape(config, defaults, model.hidden_size);
  const int max_positions = config.count("max_position_embeddings", kMaxContext, defaults.max_positions);
  const RopeSettings rope = read_rope(config, defaults.rope, attention.shape.head_dim, max_positions);
  attention.rope = rope.rope;
  model.max_context = rope.max_context;

  const MlpSpec mlp{
      .width = config.count("intermediate_size", kMaxWidth, defaults.mlp_width),
      .activation = read_activation(config, defaults.activation_key, defaults.activation, /*in_tower=*/false)};
  const LayerSpec layer{.mixer = {{NormSpec{"input_layernorm", eps}, attention}},
                        .feed_forward = {{NormSpec{"post_attention_layernorm", eps}, mlp}}};
  model.layers.assign(config.count("num_hidden_layers", kMaxLayers, defaults.layers), layer);
  return model;
}

int read_window(const ModelSpec& model, const Config& config) {
  const int window = config.is_null("sliding_window") ? kMaxContext : config.count("sliding_window", kMaxContext, 4096);
  return window < model.max_context ? window : kMaxContext;
}

void apply_sliding_window(ModelSpec& model, const Config& config, int first_layer) {
  const int window = read_window(model, config);
  if (window == kMaxContext) return;
  const std::vector<std::string> types = read_layer_types(config, model.layers.size());
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    if (types.empty() ? i >= first_layer : types[i] == "sliding_attention")
      model.layers[i].attention().shape.window = window;
  }
}

ModelSpec llama(const Config& config) { return llama_with(config, {}); }

}  // namespace trelliq::families
