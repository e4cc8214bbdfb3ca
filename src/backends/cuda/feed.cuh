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

/// Joins the spans of a block of a row's attention. It finds them first, which it can do before they are written.
class Merge {
 public:
  Merge() = default;

  /// `entry` is the row in `partials`, and `index` its place in the cache.
  __device__ __forceinline__ Merge(const Partials& partials, int entry, int index, int block)
      : heads_(partials.shape.heads), width_(heads_ * partials.shape.head_dim) {
    const int channel = block * kBlock + 4 * lane_id();
    const size_t first = static_cast<size_t>(entry) * partials.max_splits;
    splits_ = channel < width_ ? KeySplit(partials, index).count : 0;
    values_ = pinned(partials.values + first * width_ + channel);
    log_sums_ = pinned(partials.log_sums + first * heads_ + quick_div(channel, partials.shape.head_dim));
  }

  __device__ __forceinline__ float4 read() const {
    constexpr int kAtOnce = 4;
    float4 sum = {};
    float total = 0;
    float best = -INFINITY;
#pragma unroll 1
    for (int split = 0; split < splits_; split += kAtOnce) {
      float4 value[kAtOnce];
      float log_sum[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool present = split + i < splits_;
        value[i] = present ? __ldcg(reinterpret_cast<const float4*>(values_ + (split + i) * width_)) : float4{};
        log_sum[i] = present ? load_popular(log_sums_ + (split + i) * heads_) : -INFINITY;
      }
      const float earlier = best;
#pragma unroll
      for (const float own : log_sum) best = fmaxf(best, own);
      const float decay = fast_exp2(earlier - best);
      sum = sum * decay;
      total *= decay;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = fast_exp2(log_sum[i] - best);
        sum = multiply_add(value[i], weight, sum);
        total += weight;
      }
    }
    return splits_ > 0 ? sum * fast_inverse(total) : float4{};
  }

 private:
  int heads_ = 0;
  int width_ = 0;
  int splits_ = 0;
  const float* values_ = nullptr;
  const float* log_sums_ = nullptr;
};

/// The gates of a block of attention's result. Each head's follow its query.
__device__ __forceinline__ float4 head_gates(const Feed& feed, int row, int block) {
  const AttentionShape& shape = feed.partials.shape;
  const int channel = block * kBlock + 4 * lane_id();
  const int head = quick_div(channel, shape.head_dim);
  const float4 x = gather<3>(feed.a, row, head < shape.heads ? channel + (head + 1) * shape.head_dim : kNoChannel);
  return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
}

/// What a block of a Feed needs in every row and step.
struct FeedConstants {
  int block;
  uint2 a_scales;
  uint2 b_scales;
  float4 norm_weight = {1, 1, 1, 1};

  __device__ __forceinline__ FeedConstants(const Feed& feed, int of_block)
      : block(of_block), a_scales(load_scales(feed.a, block)), b_scales(load_scales(feed.b, block)) {
    if (feed.norm_weight != nullptr) norm_weight = load_floats(feed.norm_weight, block);
  }
};

/// Stores what later stages need of a block's value before the norm. Of the warps that compute it, one does.
__device__ __forceinline__ void keep(const Feed& feed, int row, int block, float4 value) {
  if (feed.kept != nullptr)
    store_activations(feed.kept + static_cast<size_t>(row) * feed.blocks * kBlock, block, value);
  if (feed.norm_weight != nullptr) {
    const float squares = warp_sum(dot(value, value));
    if (lane_id() == 0) __stcg(feed.squares + row * feed.blocks + block, squares);
  }
}

__device__ __forceinline__ int rows_of(const Feed& feed, const StepView& step) {
  return feed.selected ? step.counts->outputs : step.counts->rows;
}

/// Enough for a sum of eight experts and a shared one to be read in one go.
constexpr int kManyParts = 9;

/// A block of one row of a Feed, which like a SourceRead can be made early. Only the step kernel has feeds that merge.
template <int kEagerParts, bool kMerges = true>
class FeedRead {
 public:
  __device__ __forceinline__ FeedRead(const Feed& feed, const StepView& step, int row, const FeedConstants& constants)
      : feed_(feed),
        step_(step),
        constants_(constants),
        row_(row),
        from_(feed.selects ? step.outputs[row] : row),
        a_(feed.a, from_, constants.block, constants.a_scales),
        b_(feed.b, from_, constants.block, constants.b_scales) {
    if (kMerges && feed.kind == FeedKind::kMerge)
      merge_ = Merge(feed.partials, from_, step.rows[from_].index, constants.block);
  }

  __device__ __forceinline__ float4 read(bool writes) {
    const float4 unnormed = value();
    if (writes) keep(feed_, row_, constants_.block, unnormed);
    return unnormed * constants_.norm_weight;
  }

 private:
  /// A `b` without parts reads as zeros.
  __device__ __forceinline__ float4 value() {
    if (feed_.is_pair()) {
      a_.start();
      b_.start();
      const float4 a = a_.finish();
      const float4 b = b_.finish();
      return feed_.kind == FeedKind::kGate ? activate(feed_.activation, a) * b : a + b;
    }
    if (feed_.kind == FeedKind::kEmbed) return embed(feed_, step_, from_, constants_.block);
    const float4 attended =
        kMerges && feed_.kind == FeedKind::kMerge
            ? merge_.read()
            : load_activations(feed_.b.values + static_cast<size_t>(from_) * feed_.b.stride, constants_.block);
    return feed_.a.parts > 0 ? attended * head_gates(feed_, from_, constants_.block) : attended;
  }

  const Feed& feed_;
  const StepView& step_;
  FeedConstants constants_;
  int row_;
  int from_;
  SourceRead<(kEagerParts < 3 ? kEagerParts : 3)> a_;
  SourceRead<kEagerParts> b_;
  Merge merge_;
};

template <int kEagerParts, bool kMerges = true>
__device__ __forceinline__ float4 evaluate(const Feed& feed, const StepView& step, int row, int block, bool writes) {
  return FeedRead<kEagerParts, kMerges>(feed, step, row, {feed, block}).read(writes);
}

}  // namespace trelliq::cuda
