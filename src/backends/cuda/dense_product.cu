// The quantizer's products, in fp32: a factorization doesn't survive the tensor cores' shorter mantissas.
//
// Roofline: the operands come from the host for each product, which takes longer than multiplying them.

#include "backends/cuda/algebra_launch.hpp"
#include "core/math.hpp"

namespace trelliq::cuda {
namespace {

constexpr int kSide = 128;  // Of a thread block's part of the result.
constexpr int kTerms = 16;
constexpr int kThreadsAcross = 16;
constexpr int kThreads = kThreadsAcross * kThreadsAcross;
constexpr int kEach = kSide / kThreadsAcross;

/// The extra column spreads a transposed operand's stores over the banks.
using Slab = float[kTerms][kSide + 1];

__device__ __forceinline__ void load_slab(const DenseOperand& from, int first, int first_term, int depth, Slab& to) {
  for (int element = threadIdx.x; element < kTerms * kSide; element += kThreads) {
    // Neighbouring threads read neighbouring values.
    const int i = from.by_term ? element % kSide : element / kTerms;
    const int term = from.by_term ? element / kSide : element % kTerms;
    const int at =
        from.by_term ? (first_term + term) * from.count + first + i : (first + i) * depth + first_term + term;
    to[term][i] = first + i < from.count && first_term + term < depth ? from.values[at] : 0;
  }
}

__global__ __launch_bounds__(kThreads) void dense_product_kernel(DenseOperand a, DenseOperand b, int depth, bool adds,
                                                                 float* out) {
  __shared__ Slab a_slab;
  __shared__ Slab b_slab;
  const int down = threadIdx.x / kThreadsAcross;
  const int across = threadIdx.x % kThreadsAcross;
  float sums[kEach][kEach] = {};
  for (int first_term = 0; first_term < depth; first_term += kTerms) {
    load_slab(a, blockIdx.y * kSide, first_term, depth, a_slab);
    load_slab(b, blockIdx.x * kSide, first_term, depth, b_slab);
    __syncthreads();
#pragma unroll 4
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
#pragma unroll
        for (int j = 0; j < kEach; ++j) {
          sums[i][j] += a_slab[term][i * kThreadsAcross + down] * b_slab[term][j * kThreadsAcross + across];
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int row = blockIdx.y * kSide + i * kThreadsAcross + down;
      const int column = blockIdx.x * kSide + j * kThreadsAcross + across;
      if (row >= a.count || column >= b.count) continue;
      float& result = out[row * b.count + column];
      result = adds ? result + sums[i][j] : sums[i][j];
    }
  }
}

}  // namespace

void launch_dense_product(DenseOperand a, DenseOperand b, int depth, bool adds, float* out, cudaStream_t stream) {
  const dim3 blocks(ceil_div(b.count, kSide), ceil_div(a.count, kSide));
  dense_product_kernel<<<blocks, kThreads, 0, stream>>>(a, b, depth, adds, out);
  check(cudaGetLastError(), "launching a dense product");
}

}  // namespace trelliq::cuda
