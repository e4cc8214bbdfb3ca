#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.hpp"
#include "models/spec.hpp"
#include "models/tower_spec.hpp"

namespace trelliq::families {

/// What absent keys mean, where families that are otherwise Llama differ.
struct Defaults {
  int max_positions = 2048;
  std::optional<int> kv_heads = {};   ///< Unset: as many as query heads.
  std::optional<int> head_dim = {};   ///< Unset: the hidden size over the heads.
  std::optional<int> mlp_width = {};  ///< Unset: it must be given.
  double eps = 1e-6;
  RopeDefaults rope = {};
  // These must be given if they are unset. Configs that are saved inside another often leave them out.
  std::optional<int> vocab_size = {};
  std::optional<int> hidden_size = {};
  std::optional<int> heads = {};
  std::optional<int> layers = {};
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
};

ModelSpec llama_with(const Config& config, const Defaults& defaults);

/// `sliding_window`, or kMaxContext if it is null or spans the model's whole context.
int read_window(const ModelSpec& model, const Config& config);

/// Gives that window to the layers that `layer_types` marks, or without that key to those from `first_layer` on.
void apply_sliding_window(ModelSpec& model, const Config& config, int first_layer);

ModelSpec qwen2_with(const Config& config, const Defaults& defaults);

/// A `head_dim` or the like.
int read_head_size(const Config& config, std::string_view key, int most, int fallback);

/// Empty if the config has no `layer_types`.
std::vector<std::string> read_layer_types(const Config& config, std::size_t layers);

/// Likewise, and refuses any type but full_attention and `other`.
std::vector<std::string> read_layer_types(const Config& config, std::size_t layers, std::string_view other);

Activation read_activation(const Config& config, std::string_view key, const char* fallback, bool in_tower);

void add_qk_norms(ModelSpec& model);

/// Makes the weight of every norm so far 1 + its tensor.
void add_one_to_norms(ModelSpec& model);

/// For a language model that may be stored beside a tower. `config` is the outer one, and `tied` its default.
void allow_wrapper(ModelSpec& model, const Config& config, bool tied = false);

struct ExpertDefaults {
  Routing routing;
  int width = 0;                     ///< 0 if they are as wide as the MLP.
  int shared_width = 0;              ///< 0 if the family has no shared expert.
  bool reads_norm_topk_prob = true;  ///< In use_sparse_layers().
};

ExpertsSpec read_experts(const Config& config, const ModelSpec& model, const ExpertDefaults& defaults);

/// Gives `experts` to every layer, and to the MTP layer.
void use_experts(ModelSpec& model, const ExpertsSpec& experts);

/// Gives experts to the layers that `decoder_sparse_step` and `mlp_only_layers` leave.
void use_sparse_layers(ModelSpec& model, const Config& config, const ExpertDefaults& defaults);

/// What Qwen3-Next and Qwen3.5 share: delta nets, gated attention, 1 + w norms and an MTP layer.
ModelSpec hybrid_with(const Config& config, const Defaults& defaults, bool by_key_head);

/// A tower's keys, where families spell them differently, and what absent ones mean.
struct TowerDefaults {
  const char* blocks_key = "num_hidden_layers";
  const char* heads_key = "num_attention_heads";
  const char* colors_key = "num_channels";
  int blocks = 0;
  int width = 0;
  int heads = 0;
  int mlp_width = 0;
  int patch_side = 0;
  const char* activation = "gelu_pytorch_tanh";
};

/// For families whose `vision_config` may name any tower.
void require_tower_type(const Config& vision, const std::string& type);

/// The sizes that every tower has, from `vision_config`.
TowerSpec tower_with(const Config& vision, const ModelSpec& model, const TowerDefaults& defaults);

/// Sets how many patches, squared, a token joins side by side.
void read_merge(TowerSpec& tower, const Config& config);

/// Half of a head's pairs turn with a patch's row and half with its column. Both halves have the even frequencies of a
/// plain RoPE unless `alternating`, which gives columns the odd ones.
RopeSpec read_patch_rope(const Config& vision, int head_dim, bool alternating);

/// The side of a square of `key` items.
int read_square(const Config& config, std::string_view key, int most, int fallback);

/// `{kind}_token_id` or `{kind}_token_index`, at either level of the config.
TokenId read_placeholder(const Config& config, const ModelSpec& model, const std::string& kind, TokenId fallback);

constexpr float kQwenTowerEps = 1e-6F;

/// What the towers of Qwen2.5-VL and later share. The default for videos' token follows `image_token`.
TowerSpec qwen_tower_with(const Config& config, const ModelSpec& model, TowerDefaults defaults, TokenId image_token);

/// Qwen3-VL's, without deepstack.
TowerSpec qwen3_tower_with(const Config& config, const ModelSpec& model, TokenId image_token);

TowerSpec gemma3_tower(const Config& config, const ModelSpec& model);
TowerSpec mistral3_tower(const Config& config, const ModelSpec& model);
TowerSpec qwen2_5_vl_tower(const Config& config, const ModelSpec& model);
TowerSpec qwen3_vl_tower(const Config& config, const ModelSpec& model);
TowerSpec qwen3_5_tower(const Config& config, const ModelSpec& model);

ModelSpec gemma3(const Config& config);
ModelSpec llama(const Config& config);
ModelSpec ministral3(const Config& config);
ModelSpec mistral(const Config& config);
ModelSpec mistral3(const Config& config);
ModelSpec mixtral(const Config& config);
ModelSpec qwen2(const Config& config);
ModelSpec qwen2_5_vl(const Config& config);
ModelSpec qwen3(const Config& config);
ModelSpec qwen3_moe(const Config& config);
ModelSpec qwen3_next(const Config& config);
ModelSpec qwen3_vl(const Config& config);
ModelSpec qwen3_vl_moe(const Config& config);
ModelSpec qwen3_5(const Config& config);
ModelSpec qwen3_5_moe(const Config& config);

}  // namespace trelliq::families
