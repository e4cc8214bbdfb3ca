#pragma once

// Attention whose heads are broad: wider than kWidestHead, or cached without values. Its kernels take the width at run
// time, and serve both paths. One stage prepares the heads, and the next attends or chooses keys.
//
// Latent attention is such attention with one key head, between two products for each query head:
//
//   q -> HeadProductStage -> BroadHeadsStage -> BroadAttentionStage -> HeadProductStage -> out

#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

constexpr int kBroadestHead = kMaxLatentRank + kMaxLatentRopeDim;
static_assert(kMaxHeadDim <= kBroadestHead && kMaxLatentRank <= kMaxHeadDim);
/// What shared memory holds in a prompt's tiles: the latents of DeepSeek and GLM.
constexpr int kBroadestTiledHead = kMaxHeadDim + 64;
/// The query heads that share one pass over their keys.
constexpr int kBroadHeadsPerTask = 16;
/// The keys that a thread block scores at a time.
constexpr int kBroadRoundKeys = 256;

inline bool is_broad(const CacheLayer& layer) { return layer.keys_only || layer.head_dim > kWidestHead; }

/// With its padding, broad or not.
inline int cached_head_dim(const CacheLayer& layer) {
  return is_broad(layer) ? round_up(layer.head_dim, kGroupChannels) : padded_head_dim(layer.head_dim);
}

struct BroadHeads {
  AttentionStage attention;  ///< Its shape's head_dim is that of the result. Without `queries`, it only appends.
  int dim;                   ///< Of queries, keys and values.
  int normed_dim;            ///< Their first channels, which the norms span.
  int first_rotated;
  bool keys_only;

  [[nodiscard]] TRELLIQ_HOST_DEVICE int padded_dim() const { return round_up(dim, kGroupChannels); }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int query_heads() const {
    return attention.queries != nullptr ? attention.partials.shape.heads : 0;
  }
  /// All that a row has: the queries, the keys, and then any values.
  [[nodiscard]] TRELLIQ_HOST_DEVICE int count() const {
    return query_heads() + attention.partials.shape.kv_heads * (keys_only ? 1 : 2);
  }
};

/// Writes the queries, and appends to the cache.
struct BroadHeadsStage {
  BroadHeads heads;
};

/// Its result is the Partials, with an entry for each row.
struct BroadAttentionStage {
  BroadHeads heads;
  const float* chosen;  ///< If set, [row][chosen_stride]: the keys that stand in for those of the shape's window.
  int chosen_stride;
  bool only_lone_rows = false;  ///< Whether another kernel takes the tiles.
};

/// ChooseKeys.
struct ChoiceStage {
  BroadHeads heads;
  Source weights;
  int kept;
  std::uint64_t* candidates;  ///< [thread block][most_candidates()]
  float* out;
  int out_stride;

  [[nodiscard]] TRELLIQ_HOST_DEVICE int most_candidates() const { return 2 * kept + kBroadRoundKeys; }
};

/// The rows that share one read of a head's matrix.
constexpr int kHeadProductRows = 16;

/// Takes each head through a plain matrix of its own.
struct HeadProductStage {
  const DeviceMatrix* matrices;  ///< On the device. Head h has matrices[2 * h].
  int heads;
  int inputs;
  int outputs;
  int carried;  ///< Channels that follow each head's inputs in `in`, and are copied to follow its outputs.
  Source in;
  Partials partials;  ///< The input if `in` has no parts. Its heads are whole blocks.
  float* out;
  int out_stride;

  [[nodiscard]] TRELLIQ_HOST_DEVICE int tasks(int rows) const { return ceil_div(rows, kHeadProductRows) * heads; }
};

}  // namespace trelliq::cuda
