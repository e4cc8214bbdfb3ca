#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.hpp"
#include "models/spec.hpp"

namespace trelliq::families {

/// What absent keys mean, where families that are otherwise Llama differ.
struct Defaults {
  int max_positions = 2048;
  std::optional<int> kv_heads = {};   ///< Unset: as many as query heads.
  std::optional<int> head_dim = {};   ///< Unset: the hidden size over the heads.
  std::optional<int> mlp_width = {};  ///< Unset: it must be given.
  double eps = 1e-6;
  RopeDefaults rope = {};
};

ModelSpec llama_with(const Config& config, const Defaults& defaults);

/// Gives `sliding_window` to the layers that `layer_types` marks, or without that key to those from `first_layer` on.
void apply_sliding_window(ModelSpec& model, const Config& config, int first_layer);

ModelSpec qwen2_with(const Config& config, const Defaults& defaults);

/// A `head_dim` or the like.
int read_head_size(const Config& config, std::string_view key, int most, int fallback);

/// Empty if the config has no `layer_types`.
std::vector<std::string> read_layer_types(const Config& config, std::size_t layers);

void add_qk_norms(ModelSpec& model);

struct ExpertDefaults {
  Routing routing;
  int width = 0;         ///< 0 if they are as wide as the MLP.
  int shared_width = 0;  ///< 0 if the family has no shared expert.
};

ExpertsSpec read_experts(const Config& config, const ModelSpec& model, const ExpertDefaults& defaults);

/// Gives `experts` to every layer, and to the MTP layer.
void use_experts(ModelSpec& model, const ExpertsSpec& experts);

/// Gives experts to the layers that `decoder_sparse_step` and `mlp_only_layers` leave, following `norm_topk_prob`.
void use_sparse_layers(ModelSpec& model, const Config& config, const ExpertDefaults& defaults);

/// What Qwen3-Next and Qwen3.5 share: delta nets, gated attention, 1 + w norms and an MTP layer.
ModelSpec hybrid_with(const Config& config, const Defaults& defaults, bool by_key_head);

ModelSpec llama(const Config& config);
ModelSpec mistral(const Config& config);
ModelSpec mixtral(const Config& config);
ModelSpec qwen2(const Config& config);
ModelSpec qwen3(const Config& config);
ModelSpec qwen3_moe(const Config& config);
ModelSpec qwen3_next(const Config& config);
ModelSpec qwen3_5(const Config& config);
ModelSpec qwen3_5_moe(const Config& config);

}  // namespace trelliq::families
