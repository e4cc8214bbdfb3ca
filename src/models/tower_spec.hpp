#pragma once

// A TowerSpec is a vision tower's structure as plain data: patches are projected, pass through pre-norm transformer
// blocks, and are joined into tokens. Its names are those of modules, below a prefix that is found in the checkpoint.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "models/spec.hpp"
#include "models/tower_ops.hpp"

namespace trelliq {

/// What comes before and after the blocks. Each takes the width that the one before it gives.
namespace step {

struct Norm {
  NormSpec norm;
  bool centered = false;  ///< Whether it is a LayerNorm, with a bias.
};

struct Positions {
  std::string table;
  int side = 0;
};

struct Linear {
  std::string name;
  int outputs = 0;
  bool transposed = false;  ///< Whether plain weights are stored [inputs, outputs].
};

struct Activate {
  Activation activation;
};

/// From patches to tokens.
struct Join {
  op::Join::As as;
};

}  // namespace step

using TowerSteps = std::vector<std::variant<step::Norm, step::Positions, step::Linear, step::Activate, step::Join>>;

/// All of a tower's blocks are alike.
struct TowerBlockSpec {
  step::Norm attention_norm;
  std::string attention;  ///< The module that holds q_proj, k_proj and v_proj, or else qkv.
  std::string attention_output;
  step::Norm mlp_norm;
  MlpSpec mlp;  ///< Without a gate, it is down(activation(up(x))).
};

/// One more part of each token's embedding. Part n is added to the residual after the language model's nth layer.
struct TowerTap {
  int after_block = 0;
  TowerSteps steps;
};

struct TowerSpec {
  VisionSpec vision;
  int width = 0;
  int heads = 0;
  std::optional<RopeSpec> rope;
  std::string patch_embedding;  ///< The tower's prefix is whatever comes before this.
  TowerSteps start;
  std::string block_prefix;  ///< Followed by the block's number and a dot.
  int blocks = 0;
  TowerBlockSpec block;
  std::vector<int> unwindowed;  ///< The blocks that see the whole picture, where the layout has windows.
  std::vector<TowerTap> taps;   ///< In the order of their blocks.
  TowerSteps end;
  std::string projector;  ///< A module outside the tower, if there is one, whose steps come last.
  TowerSteps projection;

  [[nodiscard]] int head_dim() const { return width / heads; }
  [[nodiscard]] int parts() const { return 1 + static_cast<int>(taps.size()); }
};

}  // namespace trelliq
