#pragma once

#include <optional>

#include "checkpoint/config.hpp"
#include "models/spec.hpp"

namespace trelliq::families {

/// What absent keys mean, where families that are otherwise Llama differ.
struct Defaults {
  int max_positions = 2048;
  std::optional<int> kv_heads = {};  ///< Unset: as many as query heads.
  std::optional<int> head_dim = {};  ///< Unset: the hidden size over the heads.
};

ModelSpec llama_with(const Config& config, const Defaults& defaults);

/// Gives `sliding_window` to the layers that `layer_types` marks, or without that key to those from `first_layer` on.
void apply_sliding_window(ModelSpec& model, const Config& config, int first_layer);

ModelSpec qwen2_with(const Config& config, const Defaults& defaults);

ModelSpec llama(const Config& config);
ModelSpec mistral(const Config& config);
ModelSpec qwen2(const Config& config);
ModelSpec qwen3(const Config& config);

}  // namespace trelliq::families
