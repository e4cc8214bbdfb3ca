#pragma once

#include "backends/cuda/step_schedule.hpp"
#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

/// A barrier for all thread blocks of a cooperative launch. It lives in shared memory. It takes most of a microsecond,
/// which a stage can spend between arrive() and wait() on whatever needs no results. Each arrive() must have exactly
/// one wait(), which counts the barriers.
struct GridBarrier {
  Arrivals* arrivals;
  unsigned expected;  ///< By the next wait(). The first has no arrive() before it.

  /// After a __syncthreads().
  __device__ __forceinline__ void arrive() const {
    const unsigned copy = threadIdx.x - (kStepThreads - kWarpSize);
    if (copy < kArrivalCopies) count_arrival(&arrivals[copy].count);
  }

  /// Arriving holds up the last warp until the thread block's stores have landed, so another one watches.
  __device__ __forceinline__ void wait() {
    if (threadIdx.x == kStepThreads - 2 * kWarpSize) {
      const unsigned wanted = expected;
      expected = wanted + gridDim.x;
      wait_for_arrivals(&arrivals[blockIdx.x % kArrivalCopies].count, wanted);
    }
    __syncthreads();
  }
};

}  // namespace trelliq::cuda
