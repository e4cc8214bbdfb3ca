#pragma once

#include "backends/cuda/stages.hpp"
#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

/// SourceRead for towers, whose sources have at most one part and no norm to finish. A warp has several blocks of a row
/// in flight, since one each wouldn't keep the memory busy.
template <int kCount>
class RowBlocks {
 public:
  /// Every `step`th block from `first` up to `end`.
  __device__ __forceinline__ RowBlocks(const Source& source, int row, int first, int step, int end) : source_(source) {
    const float* values = source.values + static_cast<size_t>(row) * source.stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int block = first + i * step;
      blocks_[i] = source.parts > 0 && block < end ? load_activations(values, block) : float4{};
    }
  }

  /// The ith of them, which is `block`.
  __device__ __forceinline__ float4 finish(int i, int block) const {
    float4 value = blocks_[i];
    if (source_.scales != nullptr) value = hadamard(value) * unpack_halves(load_halves(source_.scales, block));
    return source_.bias != nullptr ? value + load_floats(source_.bias, block) : value;
  }

 private:
  const Source& source_;
  float4 blocks_[kCount];
};

}  // namespace trelliq::cuda
