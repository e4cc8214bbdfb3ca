#pragma once

// A ModelSpec is a model's structure as plain data: what its config says, with the names of its tensors.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "models/rope.hpp"

namespace trelliq {

// Every backend handles what lies within these limits.
constexpr int kMaxContext = 1 << 24;
constexpr int kMaxVocabulary = 1 << 20;
constexpr int kMaxWidth = 1 << 17;
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadDim = 256;  // And a multiple of 4.

/// x * weight / sqrt(mean(x^2) + eps).
struct NormSpec {
  std::string tensor;  ///< Without ".weight", and within a layer without the layer's prefix.
  float eps = 0;
};

/// Causal attention, in which `heads / kv_heads` query heads share each key and value head.
struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 0;
  int window = kMaxContext;  ///< The keys that a token sees, its own included.

  [[nodiscard]] TRELLIQ_HOST_DEVICE int group() const { return heads / kv_heads; }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int first_visible(int index) const {
    return index < window ? 0 : index + 1 - window;
  }
};

struct AttentionSpec {
  std::string q = "self_attn.q_proj";
  std::string k = "self_attn.k_proj";
  std::string v = "self_attn.v_proj";
  std::string o = "self_attn.o_proj";
  AttentionShape shape;
  std::optional<NormSpec> q_norm;  ///< Over each head, before the rotation.
  std::optional<NormSpec> k_norm;
  std::optional<RopeSpec> rope;
};

enum class Activation : std::uint8_t { kSilu, kGeluTanh };
// kGeluTanh is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691216057308F;
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

/// down(activation(gate(x)) * up(x)).
struct MlpSpec {
  std::string gate = "mlp.gate_proj";
  std::string up = "mlp.up_proj";
  std::string down = "mlp.down_proj";
  int width = 0;
  Activation activation = Activation::kSilu;
};

/// x += block(norm(x)), in fp32.
template <class... Blocks>
struct Sublayer {
  std::optional<NormSpec> norm;
  std::variant<Blocks...> block;
};

/// Layers share nothing, so any of them may differ from the others in any way, or lack a sublayer.
struct LayerSpec {
  std::optional<Sublayer<AttentionSpec>> mixer;  ///< Mixes across tokens.
  std::optional<Sublayer<MlpSpec>> feed_forward;

  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer.value().block); }
};

struct ModelSpec {
  std::string architecture;
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 0;
  std::string embedding = "model.embed_tokens";
  std::string layer_prefix = "model.layers.";  ///< Followed by the layer's number and a dot.
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  std::string head = "lm_head";
  bool tied_head = false;  ///< Whether the embedding serves if no head is stored.
};

/// Throws if the family is unknown or a setting is invalid.
ModelSpec read_model_spec(const Config& config);

}  // namespace trelliq
