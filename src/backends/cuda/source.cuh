#pragma once

// Reading stored buffers, and the functions of single values, as one warp on one row.

#include <climits>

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

constexpr int kNoChannel = -1;

/// Each lane gets the aligned four that hold a channel of its own choice, or zeros for kNoChannel. It reads every block
/// between those that are asked for.
template <int kEagerParts>
__device__ __forceinline__ float4 gather(const Source& source, int row, int channel) {
  const int own = channel < 0 ? -1 : channel / kBlock;
  const int last = __reduce_max_sync(kAllLanes, own);
  float4 result = {};
  for (int block = __reduce_min_sync(kAllLanes, own < 0 ? INT_MAX : own); block <= last; ++block) {
    const float4 all = SourceRead<kEagerParts>(source, row, block).finish();
    const auto pick = [&](float value) { return __shfl_sync(kAllLanes, value, channel / 4); };
    const float4 picked = {pick(all.x), pick(all.y), pick(all.z), pick(all.w)};
    if (block == own) result = picked;
  }
  return result;
}

template <int kEagerParts>
__device__ __forceinline__ float gather_one(const Source& source, int row, int channel) {
  return channel_of(gather<kEagerParts>(source, row, channel), channel % 4);
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ __forceinline__ float4 activate(Activation activation, float4 v) {
  const auto one = [&](float x) {
    const float slope = activation == Activation::kSilu ? x : x * (kGeluLinear + kGeluCubic * x * x);
    return __fdividef(x, 1 + __expf(-slope));
  };
  return {one(v.x), one(v.y), one(v.z), one(v.w)};
}

}  // namespace trelliq::cuda
