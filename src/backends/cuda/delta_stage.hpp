#pragma once

// A gated delta net on the GPU. Heads are padded with zeros to 128 channels in the state and in the chunks.

#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

// NOLINTBEGIN(*-avoid-c-arrays): std::array isn't device code.

static_assert(kMaxDeltaDim == kBlock, "A warp holds a head as it does a block.");

/// All that a token does to the state: S = S * decay + outer(key, delta).
struct alignas(16) LoggedToken {
  float key[kMaxDeltaDim];
  float delta[kMaxDeltaDim];
  float decay;
};

struct HeadState {
  float matrix[kMaxDeltaDim][kMaxDeltaDim];  ///< [value channel][key channel], after the folded tokens.
  LoggedToken log[kRewindTokens];            ///< A ring, by index.
};

constexpr int kEarlierTaps = kMaxConvWidth - 1;
/// The convolution's inputs are kept in a ring too. A short run writes none that it reads, since q's and k's are read
/// by several thread blocks.
constexpr int kConvTokens = kRewindTokens + kEarlierTaps;
using ConvRing = float[kConvTokens][kMaxDeltaDim];

/// One layer's part of a slot: a HeadState for each value head, then a ConvRing for each head of q, k and v.
constexpr std::int64_t delta_state_bytes(const DeltaShape& shape) {
  return shape.value_heads * std::int64_t{sizeof(HeadState)} +
         (2 * shape.key_heads + shape.value_heads) * std::int64_t{sizeof(ConvRing)};
}

/// Rows are padded to spread a matrix's eight over the banks of shared memory.
template <int kColumns>
using ChunkMatrix = std::uint16_t[kChunkTokens][kColumns + 8];

struct alignas(16) KeyChunk {
  ChunkMatrix<kMaxDeltaDim> queries;
  ChunkMatrix<kMaxDeltaDim> keys;
};

struct alignas(16) ValueChunk {
  ChunkMatrix<kMaxDeltaDim> values;
  ChunkMatrix<kChunkTokens> solve;  ///< Takes each token's error against the chunk's first state to its delta.
  ChunkMatrix<kChunkTokens> mix;    ///< What each token's result takes from each delta.
  float since_start[kChunkTokens];  ///< The decay from the chunk's start through each token.
  float until_end[kChunkTokens];    ///< And from after it to the end.
};

/// The first kConvInputs go through the convolution.
enum DeltaInput : std::uint8_t { kDeltaQ, kDeltaK, kDeltaV, kDeltaZ, kDeltaA, kDeltaB, kDeltaInputs };
constexpr int kConvInputs = 3;

/// As a Slice.
struct SourceSlice {
  Source source;
  int offset;
  int stride;
};

struct DeltaStage {
  SourceSlice inputs[kDeltaInputs];
  DeltaShape shape;
  const float* conv;
  const float* a_log;
  const float* dt_bias;
  HeadNorm norm;
  SlotPart state;
  float* out;
  int out_stride;
  SlotPart next_state;  ///< The step kernel only: that of the next such stage, if there is one of this shape.
  // Tiled kernels only.
  KeyChunk* key_chunks;      ///< [chunk][key head]
  ValueChunk* value_chunks;  ///< [chunk][value head]
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace trelliq::cuda
