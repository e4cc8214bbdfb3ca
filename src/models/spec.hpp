#pragma once

// A ModelSpec is a model's structure as plain data: what its config says, with the names of its tensors.

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "models/rope.hpp"
#include "models/vision_spec.hpp"

namespace trelliq {

// Every backend handles what lies within these limits.
constexpr int kMaxContext = 1 << 24;
constexpr int kMaxVocabulary = 1 << 20;
constexpr int kMaxWidth = 1 << 17;
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadDim = 256;   // And a multiple of 4.
constexpr int kMaxDeltaDim = 128;  // Likewise.
constexpr int kMaxConvWidth = 4;
constexpr int kMaxExperts = 512;
constexpr int kMaxChosenExperts = 16;

/// x * weight / sqrt(mean(x^2) + eps).
struct NormSpec {
  std::string tensor;  ///< Without ".weight", and within a layer without the layer's prefix.
  float eps = 0;
  bool plus_one = false;  ///< Whether the weight is 1 + the stored tensor.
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

/// Queries grow by 1 + rate * ln(1 + the whole periods before their position), as in Llama 4.
struct QueryGrowth {
  float rate = 0;
  int period = 1;

  [[nodiscard]] TRELLIQ_HOST_DEVICE float at(int position) const {
    const int periods = rate == 0 ? 0 : position / period;
    return periods == 0 ? 1 : 1 + rate * logf(static_cast<float>(1 + periods));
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
  bool gated = false;  ///< Whether `q` also gives each head a gate for its output.
  QueryGrowth growth;
};

/// A gated delta net, in which `value_heads / key_heads` value heads share each query and key head.
struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int conv_width = 0;

  [[nodiscard]] TRELLIQ_HOST_DEVICE int group() const { return value_heads / key_heads; }
  /// The convolution's: all of q, then k, then v.
  [[nodiscard]] TRELLIQ_HOST_DEVICE int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};
/// Added to the sum of squares of each head of q and k.
constexpr float kDeltaUnitEps = 1e-6F;

struct DeltaNetSpec {
  std::string module = "linear_attn";
  DeltaShape shape;
  float eps = 0;
  /// Whether in_proj_qkvz and in_proj_ba, each ordered by key head, take the place of in_proj_qkv, _z, _b and _a.
  bool by_key_head = false;
};

/// The `chosen` highest logits win, the lower number in a tie, and are weighted by a softmax.
struct Routing {
  int experts = 0;
  int chosen = 0;
  bool renormalize = true;  ///< Whether the softmax is over the chosen alone.
};

enum class Activation : std::uint8_t { kSilu, kGeluTanh, kGeluErf };  // The last only in towers.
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

/// A router, `gate`, picks among the MLPs `experts.{e}`. These may also be stacked, as `experts.gate_up_proj` and
/// `experts.down_proj`.
struct ExpertsSpec {
  std::vector<std::string> modules = {"mlp"};  ///< What holds them all: the first of these that is stored.
  Routing routing;
  MlpSpec expert = {"gate_proj", "up_proj", "down_proj"};
  int shared_width = 0;  ///< Of `shared_expert`, which `shared_expert_gate` weighs; 0 if there is none.
};

/// x += output_norm(block(norm(x))), in fp32.
template <class... Blocks>
struct Sublayer {
  std::optional<NormSpec> norm;
  std::variant<Blocks...> block;
  std::optional<NormSpec> output_norm = {};
};

/// Layers share nothing, so any of them may differ from the others in any way, or lack a sublayer.
struct LayerSpec {
  std::optional<Sublayer<AttentionSpec, DeltaNetSpec>> mixer;  ///< Mixes across tokens.
  std::optional<Sublayer<MlpSpec, ExpertsSpec>> feed_forward;

  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer.value().block); }
  [[nodiscard]] const AttentionSpec& attention() const { return std::get<AttentionSpec>(mixer.value().block); }
};

/// Multi-token prediction: the model's head reads final_norm(layer(fc(a token's embedding, the state before it))), both
/// normed. That state is the output of the model's final norm or, further into a draft, of this one's.
struct MtpSpec {
  std::string prefix = "mtp.";  ///< Of all its tensors.
  NormSpec embedding_norm;
  NormSpec state_norm;
  std::string fc = "fc";
  std::string layer_prefix = "layers.0.";
  LayerSpec layer;  ///< Its mixer is attention.
  NormSpec final_norm;
};

struct TowerSpec;

struct ModelSpec {
  std::string architecture;
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 0;
  /// What the names of the embedding, the layers and the final norm start with: the first of these that is stored.
  std::vector<std::string> roots = {"model."};
  std::string embedding = "embed_tokens";
  float embedding_scale = 1;
  std::string layer_prefix = "layers.";  ///< Followed by the layer's number and a dot.
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  std::string head = "lm_head";
  bool tied_head = false;      ///< Whether the embedding serves if no head is stored.
  std::optional<MtpSpec> mtp;  ///< If the family has such a layer. Checkpoints often leave it out.
  /// Both are set if the config describes a tower that can run. Checkpoints may leave its weights out.
  std::optional<VisionSpec> vision;
  std::shared_ptr<const TowerSpec> tower;
  std::string tower_problem;  ///< Why they aren't, in a family that has one.
};

/// The language model's settings, which a multimodal config keeps in a section.
Config text_config(const Config& config);

/// Throws if the family is unknown or a setting is invalid.
ModelSpec read_model_spec(const Config& config);

}  // namespace trelliq
