#pragma once

// The operations that only a vision tower has. Its rows are the patches of one Picture, and it shares Rotations,
// RmsNorm, Linear, Gate and Add with language models. No buffer is wider than kMaxTowerWidth, and those that
// are joined or given positions are a multiple of 4 wide.

#include <array>
#include <cmath>
#include <optional>

#include "models/ops.hpp"

namespace trelliq {

constexpr int kMaxTowerWidth = 1 << 14;
constexpr int kMaxTowerHeadDim = 128;  // And a multiple of 4.
constexpr int kMaxPatches = 1 << 17;
constexpr int kColors = 3;

/// The two entries of a table of `side` that place `at` of `size` lies between, when their first and last coincide.
struct Between {
  int low;
  int high;
  float toward_high;

  TRELLIQ_HOST_DEVICE Between(int at, int size, int side) {
    const float place = size > 1 ? static_cast<float>(at * (side - 1)) / static_cast<float>(size - 1) : 0;
    low = static_cast<int>(place);
    high = low + 1 < side ? low + 1 : low;
    toward_high = place - static_cast<float>(low);
  }
};

namespace op {

/// out[color][frame][y][x] = the patch's byte * scale[color] + shift[color].
struct Pixels {
  int side;
  int frames;
  std::array<float, kColors> scale;
  std::array<float, kColors> shift;
  BufferId out;
};

/// out = in + a table [side * side, width], stretched bilinearly over the picture's patches (see Between).
struct AddPositions {
  BufferId in;
  VectorId table;
  int side;
  BufferId out;
};

/// out = (in - mean(in)) * weight / sqrt(variance(in) + eps) + bias.
struct LayerNorm {
  BufferId in;
  NormWeights norm;
  VectorId bias;
  BufferId out;
};

/// out = activation(in).
struct Activate {
  BufferId in;
  Activation activation;
  BufferId out;
};

/// Rotates each head of q and k as Attention does, and attends to all the patches, or to the row's window of them.
struct PatchAttention {
  Slice q;  ///< Each is heads * head_dim channels, from an offset that is a multiple of 4.
  Slice k;
  Slice v;
  std::optional<BufferId> rotations;
  int heads;
  int head_dim;
  float scale;
  bool windowed;
  BufferId out;
};

/// Makes one row of each `rows` adjacent ones.
struct Join {
  enum class As : std::uint8_t {
    kRows,      ///< out[row * width + channel]
    kChannels,  ///< out[channel * rows + row]
    kMean,
  };
  BufferId in;
  int rows;
  As as;
  BufferId out;
};

/// Writes one part of each token's embedding. `in` has a row for each token, in the order of Picture::tokens.
struct Emit {
  BufferId in;
  int part;
};

}  // namespace op
}  // namespace trelliq
