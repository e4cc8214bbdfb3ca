#pragma once

#include "backends/cuda/ptx.cuh"

namespace trelliq::cuda {

/// A barrier for all thread blocks of a cooperative launch. It lives in shared memory, and the last thread works it.
struct GridBarrier {
  unsigned* arrivals;  ///< Zero at the launch.
  unsigned expected;

  __device__ __forceinline__ void arrive() {
    __syncthreads();
    if (threadIdx.x != blockDim.x - 1) return;
    count_arrival(arrivals);
    expected += gridDim.x;
  }

  __device__ __forceinline__ void wait() const {
    if (threadIdx.x == blockDim.x - 1) wait_for_arrivals(arrivals, expected);
    __syncthreads();
  }
};

}  // namespace trelliq::cuda
