// The tiled path's work between products.
//
// Roofline: each reads its operands and writes its result once.

#include "backends/cuda/feed.cuh"
#include "backends/cuda/launch.hpp"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;

template <class Stage>
__global__ __launch_bounds__(kThreads) void stage_kernel(const __grid_constant__ Stage stage,
                                                         const __grid_constant__ StepView step) {
  run_stage(stage, step);
}

__device__ __forceinline__ void store_input(const Product& product, int row, int block, uint2 halves) {
  const int lane = lane_id();
  if (!product.wide) {
    reinterpret_cast<uint2*>(product.input +
                             (static_cast<size_t>(row) * product.matrix.blocks + block) * kBlock)[lane] = halves;
    return;
  }
  // MMA j of a run takes inputs 2j + 8h and the next of each tile t, as word t of its 16-byte piece h.
  auto* words = reinterpret_cast<uint32_t*>(product.wide_input(row, block, lane / 16)) + lane / 4 % 4;
  const int piece = lane % 2 * 4 + lane / 2 % 2;
  words[4 * (piece ^ row % 8)] = halves.x;
  words[4 * ((piece + 2) ^ row % 8)] = halves.y;
}

// Writes each product's fp16 input, a thread block to a row. Nearly every row fits fp16 well under a fixed gain, so
// that is tried first, and only a row that doesn't is written again with a gain of its own.
template <int kEagerParts>
__global__ __launch_bounds__(kThreads,
                             kEagerParts == 1 ? 2 : 1) void prepare_kernel(const __grid_constant__ ProductStage stage,
                                                                           const __grid_constant__ StepView step) {
  constexpr float kUsualGain = 16;
  __shared__ unsigned largest_bits[kMaxProducts];
  __shared__ float gains[kMaxProducts];
  const Feed& feed = stage.feed;
  const int row = blockIdx.x;
  if (row >= rows_of(feed, step)) return;
  if (threadIdx.x < kMaxProducts) {
    largest_bits[threadIdx.x] = 0;
    gains[threadIdx.x] = kUsualGain;
  }
  __syncthreads();

  for (int attempt = 0; attempt < 2; ++attempt) {
    for (int block = warp_id(); block < feed.blocks; block += kWarps) {
      const float4 value = evaluate<kEagerParts>(feed, step, row, block, attempt == 0);
      for (int i = 0; i < stage.count; ++i) {
        const uint16_t* scales = stage.products[i].matrix.input_scales;
        const float4 x = scales != nullptr ? hadamard(value * unpack_halves(load_halves(scales, block))) : value;
        store_input(stage.products[i], row, block, pack_halves(x * gains[i]));
        const unsigned bits = largest_size_bits(x);
        if (lane_id() == 0) atomicMax(&largest_bits[i], bits);
      }
    }
    __syncthreads();
    bool again = false;
    if (attempt == 0 && threadIdx.x < stage.count) {
      const float largest = __uint_as_float(largest_bits[threadIdx.x]);
      again = largest > 1e-30F && (largest * kUsualGain < 0x1p-6F || largest * kUsualGain > 0x1p15F);
      if (again) gains[threadIdx.x] = 1024 / largest;
      stage.products[threadIdx.x].row_scales[row] = 1 / gains[threadIdx.x];
    }
    if (__syncthreads_or(again) == 0) return;
  }
}

}  // namespace

void launch(const StoreStage& stage, const TiledLaunch& on) {
  const int items = on.rows_of(stage.feed) * stage.feed.blocks;
  if (items > 0) stage_kernel<<<ceil_div(items, kWarps), kThreads, 0, on.stream>>>(stage, on.step);
  check(cudaGetLastError(), "launching a row kernel");
}

void launch(const RotationStage& stage, const TiledLaunch& on) {
  stage_kernel<<<on.counts.rows, stage.stride / 2, 0, on.stream>>>(stage, on.step);
  check(cudaGetLastError(), "launching the rotations");
}

void prepare_inputs(const ProductStage& stage, const TiledLaunch& on) {
  const bool split = stage.feed.a.parts > 1 || stage.feed.b.parts > 1;
  (split ? prepare_kernel<8> : prepare_kernel<1>)<<<on.rows_of(stage.feed), kThreads, 0, on.stream>>>(stage, on.step);
  check(cudaGetLastError(), "launching a row kernel");
}

}  // namespace trelliq::cuda
