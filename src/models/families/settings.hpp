#pragma once

// What families are written with. Each starts from Llama, and states how it differs.

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.hpp"
#include "models/spec.hpp"

namespace trelliq::families {

// llama.cpp

/// What absent keys mean, where families that are otherwise Llama differ.
struct Defaults {
  int max_positions = 2048;
  std::optional<int> kv_heads = {};   ///< Unset: as many as query heads.
  std::optional<int> head_dim = {};   ///< Unset: the hidden size over the heads.
  std::optional<int> mlp_width = {};  ///< Unset: it must be given.
  double eps = 1e-6;
  RopeDefaults rope = {};
  bool tied = false;
  // These must be given if they are unset. Configs that are saved inside another often leave them out.
  std::optional<int> vocab_size = {};
  std::optional<int> hidden_size = {};
  std::optional<int> heads = {};
  std::optional<int> layers = {};
  const char* eps_key = "rms_norm_eps";
  const char* activation_key = "hidden_act";  ///< Null if the family reads it itself.
  const char* activation = "silu";
};

ModelSpec llama_with(const Config& config, const Defaults& defaults);
/// All but its attention, and RoPE's effect on its context.
ModelSpec llama_without_attention(const Config& config, const Defaults& defaults);

// settings.cpp

/// A `head_dim` or the like.
int read_head_size(const Config& config, std::string_view key, int most, int fallback);
/// A number of key and value heads that divides `heads`.
int read_kv_heads(const Config& config, std::string_view key, int heads, int fallback);
Activation read_activation(const Config& config, std::string_view key, const char* fallback);
/// 0 if it is null.
float read_cap(const Config& config, std::string_view key, std::optional<double> fallback = {});
/// `llama_4_scaling_beta`.
QueryGrowth read_growth(const Config& config, const RopeDefaults& defaults);
/// One of the `allowed`.
std::string read_choice(const Config& config, std::string_view key, const std::vector<std::string>& allowed);
/// For an option that would change the maths, and that nothing here computes.
void refuse_if(const Config& config, std::string_view key, bool set, std::string_view instead = "a model without it");

/// For a language model that may be stored beside a tower. `config` is the outer one, and `tied` its default.
void allow_wrapper(ModelSpec& model, const Config& config, bool tied = false);

// wiring.cpp

void add_qk_norms(ModelSpec& model, NormScope scope = NormScope::kHeadsAlike);
void for_each_norm(ModelSpec& model, const std::function<void(NormSpec&)>& change);
/// Makes the weight of every norm so far 1 + its tensor.
void add_one_to_norms(ModelSpec& model);

/// The norms before and after each block of a layer. Null stands for none.
struct NormNames {
  const char* before_mixer = nullptr;
  const char* after_mixer = nullptr;
  const char* before_feed_forward = nullptr;
  const char* after_feed_forward = nullptr;
};
void name_norms(ModelSpec& model, const NormNames& names);

void pair_adjacent_channels(ModelSpec& model);
/// Each MLP becomes down(activation(up(x))).
void drop_gates(ModelSpec& model);

// layer_types.cpp

/// A list with an item for each layer; empty if the config lacks it.
std::vector<std::string> read_per_layer(const Config& config, std::string_view key, std::size_t layers,
                                        const std::vector<std::string>& allowed);

/// The layers that `layer_types` gives this type, its others being full_attention; without that key, the `usual` ones.
std::vector<bool> layers_of_type(const ModelSpec& model, const Config& config, const std::string& type,
                                 const std::function<bool(int)>& usual);

/// Likewise for sliding_attention, and gives them `sliding_window`, unless that is null or spans the whole context.
std::vector<bool> use_windows(ModelSpec& model, const Config& config, const std::function<bool(int)>& usual,
                              int usual_window = 4096);

inline auto all_but_every(int period) {
  return [period](int layer) { return (layer + 1) % period != 0; };
}
inline auto all_from(int first) {
  return [first](int layer) { return layer >= first; };
}

/// Gives the `sliding` layers the RoPE that the config has for their type.
void use_window_rope(ModelSpec& model, const Config& config, const std::vector<bool>& sliding, RopeDefaults defaults);

// experts.cpp

struct ExpertDefaults {
  Routing routing;
  int width = 0;                     ///< 0 if they are as wide as the MLP.
  int shared_width = 0;              ///< Of Qwen's, which has a gate; 0 if the family has none.
  bool reads_norm_topk_prob = true;  ///< In use_sparse_layers() and use_deepseek_experts().
};

ExpertsSpec read_experts(const Config& config, const ModelSpec& model, const ExpertDefaults& defaults);

/// With Mixtral's names.
ExpertsSpec read_numbered_experts(const Config& config, const ModelSpec& model, const ExpertDefaults& defaults);

/// Adds a shared expert as wide as `key` of the others.
void read_shared_experts(ExpertsSpec& experts, const Config& config, std::string_view key, int fallback);

/// Gives `experts` to every layer and the MTP layer, or only to the `sparse` layers.
void use_experts(ModelSpec& model, const ExpertsSpec& experts, const std::function<bool(int)>& sparse = {});

/// Gives experts to the layers that `decoder_sparse_step` and `mlp_only_layers` leave.
void use_sparse_layers(ModelSpec& model, const Config& config, const ExpertDefaults& defaults);

/// The router that DeepSeek V3 has, and what absent keys mean.
struct DeepseekDefaults {
  ExpertDefaults experts;
  int shared = 1;
  std::optional<int> dense_layers = {};  ///< Unset if the family ignores `first_k_dense_replace`.
  double gain = 1;
  Scoring scoring = {.sigmoid = true};  ///< A sigmoid comes with a bias.
  bool reads_groups = true;
  float up_divisor = 1;
};
void use_deepseek_experts(ModelSpec& model, const Config& config, const DeepseekDefaults& defaults);

// latent.cpp

struct LatentDefaults {
  int query_rank = 1536;
  int rank = 512;
  int plain_dim = 128;
  int value_dim = 128;
  bool reads_rope_interleave = true;
};

/// Llama with latent attention.
ModelSpec latent_with(const Config& config, const Defaults& defaults, const LatentDefaults& latent);

// Families that others start from.

ModelSpec qwen2_with(const Config& config, const Defaults& defaults);
/// What Qwen3-Next and Qwen3.5 share: delta nets, gated attention, 1 + w norms and an MTP layer.
ModelSpec hybrid_with(const Config& config, const Defaults& defaults, bool by_key_head);
/// What every Gemma has: a scaled embedding, GELU, and norms on both sides of each block.
ModelSpec gemma_with(const Config& config, Defaults defaults);
/// Gemma 2 and 3 also have a scale of their own for attention, and only write text here.
void scale_gemma_attention(ModelSpec& model, const Config& config);

}  // namespace trelliq::families
