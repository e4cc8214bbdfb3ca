#pragma once

// Everything that happens between products, as functions of one warp on one block of one row.

#include "backends/cuda/stages.hpp"
#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

/// Reads a Source in two steps, so that a caller can have all its loads in flight before it waits for any.
/// The first kEagerParts parts are among those loads.
template <int kEagerParts>
class SourceRead {
 public:
  __device__ __forceinline__ SourceRead(const Source& source, int row, int block)
      : source_(source), row_(row), block_(block) {
    load_parts(0);
    if (source.scales != nullptr) scales_ = load_halves(source.scales, block);
    if (source.bias != nullptr) bias_ = load_floats(source.bias, block);
    if (source.squares != nullptr) squares_ = square(lane_id()) + square(lane_id() + kWarpSize);
  }

  __device__ __forceinline__ float4 finish() {
    float4 value = sum_parts({});
    for (int first = kEagerParts; first < source_.parts; first += kEagerParts) {
      load_parts(first);
      value = sum_parts(value);
    }
    if (source_.scales != nullptr) value = hadamard(value) * unpack_halves(scales_);
    if (source_.squares != nullptr) {
      for (int at = lane_id() + 2 * kWarpSize; at < source_.square_blocks; at += kWarpSize) squares_ += square(at);
      value = value * rsqrtf(warp_sum(squares_) * source_.inverse_width + source_.eps);
    }
    return value + bias_;
  }

 private:
  __device__ __forceinline__ void load_parts(int first) {
    const float* row = source_.values + static_cast<size_t>(row_) * source_.stride;
#pragma unroll
    for (int i = 0; i < kEagerParts; ++i) {
      const bool present = first + i < source_.parts;
      parts_[i] = present ? load_activations(row + (first + i) * source_.part_stride, block_) : float4{};
    }
  }

  __device__ __forceinline__ float4 sum_parts(float4 sum) const {
#pragma unroll
    for (const float4& part : parts_) sum = sum + part;
    return sum;
  }

  __device__ __forceinline__ float square(int at) const {
    return at < source_.square_blocks ? __ldcg(source_.squares + row_ * source_.square_blocks + at) : 0;
  }

  const Source& source_;
  int row_;
  int block_;
  float4 parts_[kEagerParts];
  uint2 scales_ = {};
  float4 bias_ = {};
  float squares_ = 0;
};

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
  return unpack_halves({pair(lane_id() % 4 * 4), pair(lane_id() % 4 * 4 + 2)});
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

__device__ __forceinline__ float4 activate(Activation activation, float4 v) {
  const auto one = [&](float x) {
    const float slope = activation == Activation::kSilu ? x : x * (kGeluLinear + kGeluCubic * x * x);
    return __fdividef(x, 1 + __expf(-slope));
  };
  return {one(v.x), one(v.y), one(v.z), one(v.w)};
}

/// kCopy, kAdd or kGate. A copy's `b` has no parts, and so reads as zeros.
template <int kEagerParts>
__device__ __forceinline__ float4 combine(const Feed& feed, int row, int block) {
  SourceRead<kEagerParts == 1 ? 1 : 2> read_a(feed.a, row, block);
  SourceRead<kEagerParts> read_b(feed.b, row, block);
  const float4 a = read_a.finish();
  const float4 b = read_b.finish();
  return feed.kind == FeedKind::kGate ? activate(feed.activation, a) * b : a + b;
}

__device__ __forceinline__ int rows_of(const Feed& feed, const StepView& step) {
  return feed.selected ? step.counts->outputs : step.counts->rows;
}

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
  } else if (kEagerParts > 2 && feed.b.parts <= 2) {
    value = combine<2>(feed, from, block);  // Loads that aren't needed still take their turn to issue.
  } else {
    value = combine<kEagerParts>(feed, from, block);
  }
  if (writes && feed.kept != nullptr) {
    store_activations(feed.kept + static_cast<size_t>(row) * feed.blocks * kBlock, block, value);
  }
  if (feed.norm_weight == nullptr) return value;
  if (writes) {
    const float squares = warp_sum(value.x * value.x + value.y * value.y + value.z * value.z + value.w * value.w);
    if (lane_id() == 0) __stcg(feed.squares + row * feed.blocks + block, squares);
  }
  return value * weight;
}

/// The whole grid runs the stage, a warp to each block of each row.
__device__ __forceinline__ void run_stage(const StoreStage& stage, const StepView& step) {
  const Feed& feed = stage.feed;
  const int warps = gridDim.x * (blockDim.x / kWarpSize);
  for (int item = warp_id() * gridDim.x + blockIdx.x; item < rows_of(feed, step) * feed.blocks; item += warps) {
    const int row = item / feed.blocks;
    const int block = item % feed.blocks;
    store_activations(stage.out + static_cast<size_t>(row) * feed.blocks * kBlock, block,
                      evaluate<2>(feed, step, row, block, true));
  }
}

__device__ __forceinline__ void run_stage(const RotationStage& stage, const StepView& step) {
  for (int index = blockIdx.x; index < step.counts->rows; index += gridDim.x) {
    const Row& row = step.rows[index];
    for (int pair = threadIdx.x; 2 * pair < stage.stride; pair += blockDim.x) {
      float2 rotation = {};
      if (pair < stage.pairs) {
        const float frequency = rope_frequency(stage.frequencies[pair], stage.frequencies[stage.pairs + pair],
                                               stage.stretch, row.length, pair, stage.pairs);
        // The angle is rounded to a float as transformers does. Taking whole turns off it needs a double.
        constexpr double kTurnsPerRadian = 0.15915494309189535;
        const double turns = __fmul_rn(static_cast<float>(row.position), frequency) * kTurnsPerRadian;
        sincospif(static_cast<float>(2 * (turns - rint(turns))), &rotation.y, &rotation.x);
      }
      __stcg(reinterpret_cast<float2*>(stage.out + index * stage.stride) + pair,
             {rotation.x * stage.amplitude, rotation.y * stage.amplitude});
    }
  }
}

}  // namespace trelliq::cuda
