#pragma once

// Hopper's tensor-core instructions, which four warps issue together and which run while those warps go on.

#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

constexpr int kGroupThreads = 4 * kWarpSize;

/// Names a B operand in shared memory: rows of 128 bytes, whose 16-byte pieces are swizzled by the row's place among
/// eight. `address` may be 32, 64 or 96 bytes into such a group of eight rows, which starts at a multiple of 1,024.
__device__ __forceinline__ uint64_t swizzled_operand(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kUnusedStride = uint64_t{1} << 16;
  return kSwizzle128 | kGroupStride | kUnusedStride | (address & 0x3FFFF) / 16;
}

/// Names an operand in shared memory that is made of matrices of 8 by 8 halves, each 128 bytes in a row. The strides
/// are the bytes between those along k, and along m or n.
__device__ __forceinline__ uint64_t tiled_operand(uint32_t address, int k_stride, int n_stride) {
  return uint64_t(n_stride / 16) << 32 | uint64_t(k_stride / 16) << 16 | (address & 0x3FFFF) / 16;
}

#define TRELLIQ_FIRST_32                                                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31"
#define TRELLIQ_SUMS_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TRELLIQ_SUMS_16(i) TRELLIQ_SUMS_4(i), TRELLIQ_SUMS_4(i + 1), TRELLIQ_SUMS_4(i + 2), TRELLIQ_SUMS_4(i + 3)
#define TRELLIQ_SUMS_64(i) TRELLIQ_SUMS_16(i), TRELLIQ_SUMS_16(i + 4), TRELLIQ_SUMS_16(i + 8), TRELLIQ_SUMS_16(i + 12)

/// Starts c += A @ B for 64x16 by 16x256 halves. Each warp has 16 rows of A and of c, laid out as for mma().
__device__ __forceinline__ void start_mma(float (&c)[32][4], uint4 a, uint64_t b) {
  asm volatile(
      "{ .reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" TRELLIQ_FIRST_32
      ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "
      "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, "
      "%65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, "
      "%86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, "
      "%106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, "
      "%124, %125, %126, %127"
      "}, {%128, %129, %130, %131}, %132, add, 1, 1, 0; }"
      : TRELLIQ_SUMS_64(0), TRELLIQ_SUMS_64(16)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/// For 64 columns, with A in shared memory like B. Unless it `adds`, c = A @ B.
__device__ __forceinline__ void start_mma(float (&c)[8][4], uint64_t a, uint64_t b, bool adds) {
  asm volatile(
      "{ .reg .pred add; setp.ne.u32 add, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" TRELLIQ_FIRST_32
      "}, %32, %33, add, 1, 1, 0, 0; }"
      : TRELLIQ_SUMS_16(0), TRELLIQ_SUMS_16(4)
      : "l"(a), "l"(b), "r"(int{adds}));
}

/// For 64 or 80 columns, where the rows of B's matrices run along n, not along k.
__device__ __forceinline__ void start_transposed_mma(float (&c)[8][4], uint4 a, uint64_t b) {
  asm volatile(
      "{ .reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" TRELLIQ_FIRST_32
      "}, {%32, %33, %34, %35}, %36, add, 1, 1, 1; }"
      : TRELLIQ_SUMS_16(0), TRELLIQ_SUMS_16(4)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ __forceinline__ void start_transposed_mma(float (&c)[10][4], uint4 a, uint64_t b) {
  asm volatile(
      "{ .reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n80k16.f32.f16.f16 {" TRELLIQ_FIRST_32
      ", %32, %33, %34, %35, %36, %37, %38, %39}, {%40, %41, %42, %43}, %44, add, 1, 1, 1; }"
      : TRELLIQ_SUMS_16(0), TRELLIQ_SUMS_16(4), TRELLIQ_SUMS_4(8), TRELLIQ_SUMS_4(9)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/// Keeps the compiler from moving its own uses of the sums past the instructions around this.
template <int kEights>
__device__ __forceinline__ void pin_sums(float (&c)[kEights][4]) {
#pragma unroll
  for (int i = 0; i < kEights; ++i) asm volatile("" : TRELLIQ_SUMS_4(i)::"memory");
}

/// An A operand must be complete before its batch opens.
__device__ __forceinline__ uint4 pinned(uint4 a) { return {pinned(a.x), pinned(a.y), pinned(a.z), pinned(a.w)}; }

#undef TRELLIQ_FIRST_32
#undef TRELLIQ_SUMS_4
#undef TRELLIQ_SUMS_16
#undef TRELLIQ_SUMS_64

/// Comes between writing a batch's registers and starting it.
__device__ __forceinline__ void open_mma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void close_mma_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the latest kRunning batches.
template <int kRunning>
__device__ __forceinline__ void wait_for_mma_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

/// A warpgroup waits until another gives it its turn. Each has a barrier of its own for that, after __syncthreads'.
__device__ __forceinline__ void wait_for_turn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(2 * kGroupThreads) : "memory");
}

__device__ __forceinline__ void give_turn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(group + 1), "n"(2 * kGroupThreads) : "memory");
}

/// A warpgroup gives up registers, or takes those that another gave up.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ CopyBarrier barrier_at(const uint64_t& word) { return {shared_address(&word)}; }

}  // namespace trelliq::cuda
