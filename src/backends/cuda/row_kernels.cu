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

/// A thread block to each row.
template <int kEagerParts>
__global__ __launch_bounds__(kThreads,
                             kEagerParts == 1 ? 2 : 1) void prepare_kernel(const __grid_constant__ ProductStage stage,
                                                                           const __grid_constant__ StepView step) {
  const int row = blockIdx.x;
  if (row >= rows_of(stage.feed, step)) return;
  write_product_inputs(stage.products, stage.count, row, stage.feed.blocks, [&](int block, bool first_try) {
    return evaluate<kEagerParts>(stage.feed, step, row, block, first_try);
  });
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
