// The tiled path's stages in which a thread block works as one. They run as they do in the step kernel.

#include <algorithm>

#include "backends/cuda/broad_attention.cuh"
#include "backends/cuda/head_product.cuh"
#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/key_choice.cuh"
#include "backends/cuda/launch.hpp"

namespace trelliq::cuda {
namespace {

template <class Stage>
__global__ __launch_bounds__(kStepThreads, 1) void block_kernel(const __grid_constant__ Stage stage,
                                                                const __grid_constant__ StepView step) {
  __shared__ Scratch scratch;
  wait_for_earlier_kernels();
  run_stage(stage, step, scratch);
}

template <class Stage>
void launch_blocks(const Stage& stage, int thread_blocks, const TiledLaunch& on) {
  if (thread_blocks > 0) launch_early(block_kernel<Stage>, {thread_blocks, kStepThreads}, on, stage, on.step);
}

}  // namespace

void launch(const NormStage& stage, const TiledLaunch& on) { launch_blocks(stage, on.rows_of(stage.feed), on); }

void launch(const BroadHeadsStage& stage, const TiledLaunch& on) {
  launch_blocks(stage, ceil_div(on.counts.rows * stage.heads.count(), kBroadHeadWarps), on);
}

void launch(const BroadAttentionStage& stage, const TiledLaunch& on) {
  const Partials& partials = stage.heads.attention.partials;
  const int tasks_each = partials.max_splits * row_tasks(partials.shape, kBroadHeadsPerTask);
  // Rows that chose their keys share none, and a few rows are quicker with a multiprocessor to each task.
  const bool tiles_fit = stage.chosen == nullptr && partials.max_splits == 1 && stage.heads.dim <= kBroadestTiledHead;
  const int tile_rows = on.counts.rows - on.counts.lone_rows;
  BroadAttentionStage rest = stage;
  rest.only_lone_rows = tiles_fit && tile_rows * tasks_each > on.gpu.multiprocessors;
  if (rest.only_lone_rows) launch_broad_prompts(stage.heads, on);
  launch_blocks(rest, (rest.only_lone_rows ? on.counts.lone_rows : on.counts.rows) * tasks_each, on);
}

void launch(const ChoiceStage& stage, const TiledLaunch& on) {
  launch_blocks(stage, std::min(on.counts.rows, on.gpu.multiprocessors), on);
}

void launch(const HeadProductStage& stage, const TiledLaunch& on) {
  launch_blocks(stage, stage.tasks(on.counts.rows), on);
}

}  // namespace trelliq::cuda
