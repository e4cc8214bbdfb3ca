#pragma once

// Everything that happens between products, as functions of one warp on one block of one row.

#include "backends/cuda/source.cuh"

namespace trelliq::cuda {

__device__ __forceinline__ float4 embed(const Feed& feed, const StepView& step, int row, int block) {
  const Row& own = step.rows[row];
  const TokenId token = own.token == kLastDrawn ? __ldcg(step.drawn + own.slot) : own.token;
  constexpr int kUnitWords = kPlainHalfBits * kWarpSize;
  const auto* unit = reinterpret_cast<const uint32_t*>(feed.table) +
                     (static_cast<size_t>(block) * feed.table_tiles + token / kTile) * kUnitWords;
  const int input_tile = lane_id() / 4;
  const auto pair = [&](int input) {
    const int word = plain_word(input_tile / 4, input, token / 8 % 2);
    return __ldg(unit + unit_word(kPlainHalfBits, 4 * (token % 8) + input_tile % 4, word));
  };
  return unpack_halves({pair(lane_id() % 4 * 4), pair(lane_id() % 4 * 4 + 2)}) * feed.scale;
}

/// Joins the spans of a row's attention. `entry` is its row in `partials`, and `index` its place in the cache.
__device__ __forceinline__ float4 merge(const Partials& partials, int entry, int index, int block) {
  constexpr int kAtOnce = 4;
  const AttentionShape& shape = partials.shape;
  const int width = shape.heads * shape.head_dim;
  const int channel = block * kBlock + 4 * lane_id();
  if (channel >= width) return {};
  const int splits = KeySplit(shape, index, partials.max_splits).count;
  const size_t first = static_cast<size_t>(entry) * partials.max_splits;
  const float* values = partials.values + first * width + channel;
  const float* log_sums = partials.log_sums + first * shape.heads + channel / shape.head_dim;
  float4 sum = {};
  float total = 0;
  float best = -INFINITY;
  for (int split = 0; split < splits; split += kAtOnce) {
    float4 value[kAtOnce];
    float log_sum[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool present = split + i < splits;
      value[i] = present ? __ldcg(reinterpret_cast<const float4*>(values + (split + i) * width)) : float4{};
      log_sum[i] = present ? __ldcg(log_sums + (split + i) * shape.heads) : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float new_best = fmaxf(best, log_sum[i]);
      const float decay = fast_exp2(best - new_best);
      const float weight = fast_exp2(log_sum[i] - new_best);
      sum = sum * decay + value[i] * weight;
      total = total * decay + weight;
      best = new_best;
    }
  }
  return sum * __fdividef(1, total);
}

/// The gates of a block of attention's result. Each head's follow its query.
__device__ __forceinline__ float4 head_gates(const Feed& feed, int row, int block) {
  const AttentionShape& shape = feed.partials.shape;
  const int channel = block * kBlock + 4 * lane_id();
  const int head = channel / shape.head_dim;
  const float4 x = gather<3>(feed.a, row, head < shape.heads ? channel + (head + 1) * shape.head_dim : kNoChannel);
  return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
}

/// kCopy, kAdd or kGate. A copy's `b` has no parts, and so reads as zeros.
template <int kEagerA, int kEagerB>
__device__ __forceinline__ float4 combine(const Feed& feed, int row, int block) {
  SourceRead<kEagerA> read_a(feed.a, row, block);
  SourceRead<kEagerB> read_b(feed.b, row, block);
  const float4 a = read_a.finish();
  const float4 b = read_b.finish();
  return feed.kind == FeedKind::kGate ? activate(feed.activation, a) * b : a + b;
}

__device__ __forceinline__ int rows_of(const Feed& feed, const StepView& step) {
  return feed.selected ? step.counts->outputs : step.counts->rows;
}

/// Enough for a sum of eight experts and a shared one to be read in one go.
constexpr int kManyParts = 9;

/// A block of a Feed. Several warps may compute the same one; the one that `writes` stores what later stages need.
template <int kEagerParts>
__device__ __forceinline__ float4 evaluate(const Feed& feed, const StepView& step, int row, int block, bool writes) {
  const int from = feed.selects ? step.outputs[row] : row;
  const float4 weight = feed.norm_weight != nullptr ? load_floats(feed.norm_weight, block) : float4{};
  float4 value;
  if (feed.kind == FeedKind::kEmbed) {
    value = embed(feed, step, from, block);
  } else if (feed.kind == FeedKind::kMerge) {
    value = merge(feed.partials, from, step.rows[from].index, block);
    if (feed.a.parts > 0) value = value * head_gates(feed, from, block);
  } else if (feed.kind == FeedKind::kHeadGate) {
    value = load_activations(feed.b.values + static_cast<size_t>(from) * feed.b.stride, block);
    value = value * head_gates(feed, from, block);
  } else if (kEagerParts <= 2 || feed.b.parts <= 2) {
    // Loads that aren't needed still take their turn to issue.
    value = combine<kEagerParts == 1 ? 1 : 2, kEagerParts == 1 ? 1 : 2>(feed, from, block);
  } else {
    value = combine<3, kEagerParts>(feed, from, block);
  }
  if (writes && feed.kept != nullptr) {
    store_activations(feed.kept + static_cast<size_t>(row) * feed.blocks * kBlock, block, value);
  }
  if (feed.norm_weight == nullptr) return value;
  if (writes) {
    const float squares = warp_sum(dot(value, value));
    if (lane_id() == 0) __stcg(feed.squares + row * feed.blocks + block, squares);
  }
  return value * weight;
}

}  // namespace trelliq::cuda
