#pragma once

// From Hopper on, a kernel may be set up and fetch constants while the one before it still runs. A step with many rows
// has about ten kernels a layer, and half of them take only a few microseconds.

#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

/// Comes before a kernel touches anything that other kernels write. It then lets the next one start.
/// Such data must not be read with __ldg(), which may be moved ahead of this.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// In its place, for a kernel that needs only what the one before it has waited for, and so runs beside that. It must
/// still call wait_for_earlier_kernels() before it ends.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct LaunchShape {
  LaunchShape(dim3 blocks, int block_threads, size_t block_bytes = 0)
      : grid(blocks), threads(block_threads), shared_bytes(block_bytes) {}
  LaunchShape(int blocks, int block_threads, size_t block_bytes = 0)
      : LaunchShape(dim3(blocks), block_threads, block_bytes) {}

  dim3 grid;
  dim3 threads;
  size_t shared_bytes;
  /// An early start gives the thread blocks to the first multiprocessors that fall idle. That slows a few long ones.
  bool starts_early = true;
  unsigned cluster = 1;  ///< Thread blocks along x. More than one needs Hopper.
};

/// Every thread block of the kernel must call wait_for_earlier_kernels(), or the next could overtake those.
template <class... Parameters>
void launch_early(void (*kernel)(Parameters...), LaunchShape shape, const Queue& queue,
                  const std::remove_const_t<Parameters>&... arguments) {
  if (shape.shared_bytes > 0) allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {shape.grid, shape.threads, shape.shared_bytes, queue.stream, attributes, 0};
  if (queue.gpu.early_launches && shape.starts_early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster, 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace trelliq::cuda
