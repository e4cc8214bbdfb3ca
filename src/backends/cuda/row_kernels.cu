// The tiled path's work between products.
//
// Roofline: each reads its operands and writes its result once.

#include "backends/cuda/half_inputs.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/row_stages.cuh"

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

/// A thread block to each row.
template <int kEagerParts>
__global__ __launch_bounds__(kThreads,
                             kEagerParts == 1 ? 2 : 1) void prepare_kernel(const __grid_constant__ ProductStage stage,
                                                                           const __grid_constant__ StepView step) {
  const int row = blockIdx.x;
  if (row >= rows_of(stage.feed, step)) return;
  write_half_inputs(
      stage.count, stage.feed.blocks,
      [&](int block, bool first_try) { return evaluate<kEagerParts>(stage.feed, step, row, block, first_try); },
      [&](int i) { return HalfInput{stage.products[i].matrix.input_scales, stage.products[i].row_scales + row}; },
      [&](int i, int block, uint2 halves) { store_input(stage.products[i], row, block, halves); });
}

/// A warp to each item.
template <class Stage>
void launch_items(const Stage& stage, int items, const TiledLaunch& on) {
  if (items > 0) stage_kernel<<<ceil_div(items, kWarps), kThreads, 0, on.stream>>>(stage, on.step);
  check(cudaGetLastError(), "launching a row kernel");
}

}  // namespace

void launch(const StoreStage& stage, const TiledLaunch& on) {
  launch_items(stage, on.rows_of(stage.feed) * stage.feed.blocks, on);
}

void launch(const ConcatStage& stage, const TiledLaunch& on) { launch_items(stage, on.counts.rows * stage.blocks, on); }

void launch(const HistoryStage& stage, const TiledLaunch& on) {
  launch_items(stage, on.counts.rows * stage.blocks, on);
}

void launch(const RotationStage& stage, const TiledLaunch& on) {
  stage_kernel<<<on.counts.rows, stage.stride / 2, 0, on.stream>>>(stage, on.step);
  check(cudaGetLastError(), "launching the rotations");
}

void prepare_inputs(const ProductStage& stage, const TiledLaunch& on) {
  const bool split = stage.feed.a.parts > 1 || stage.feed.b.parts > 1;
  (split ? prepare_kernel<kManyParts> : prepare_kernel<1>)<<<on.rows_of(stage.feed), kThreads, 0, on.stream>>>(stage,
                                                                                                               on.step);
  check(cudaGetLastError(), "launching a row kernel");
}

}  // namespace trelliq::cuda
