#pragma once

// Experts in the step kernel. A task is one matrix of one row's use: a part of its inputs, and a slice of its outputs.
// Each of the first stage's tasks routes its row for itself, which is quicker than a barrier would be, and one more
// task for each row stores the routes for the second.
//
// Roofline: the chosen experts' bytes, for each row. With small experts, the chain of loads that finds them.

#include "backends/cuda/routing.cuh"
#include "backends/cuda/streamed_product.cuh"

namespace trelliq::cuda {

static_assert(kMaxExperts <= kStepThreads);

struct ExpertScratch {
  union {
    ProductScratch product;
    RoutingScratch routing;
  };
  DeviceMatrix matrices[kExpertMatrices];
  Share share;
  float* out;  ///< Where the task's results start.
  float weight;
};

/// Tasks are numbered [row][use][matrix][part][slice].
struct ExpertTask {
  int slices;
  int slice;
  int part;
  int matrix;
  int use;
  int row;

  __device__ __forceinline__ ExpertTask(const ExpertStage& stage, int rows, int index)
      : slices(stage.slices[rows - 1]) {
    const auto take = [&](int count) {
      const int rest = quick_div(index, count);
      const int digit = index - rest * count;
      index = rest;
      return digit;
    };
    slice = take(slices);
    part = take(stage.parts);
    matrix = stage.first_matrix() + take(stage.matrices_in_stage());
    use = take(stage.uses);
    row = index;
  }
};

/// One warp fetches the expert's matrices, and works out the task's Share.
__device__ __forceinline__ void look_up(const ExpertStage& stage, const ExpertTask& task, Route route,
                                        ExpertScratch& scratch) {
  Share& share = scratch.share;
  static_assert(sizeof scratch.matrices <= kWarpSize * sizeof(uint2));
  if (lane_id() < sizeof scratch.matrices / sizeof(uint2)) {
    const auto* table = reinterpret_cast<const uint2*>(stage.matrices + route.expert * kExpertMatrices);
    reinterpret_cast<uint2*>(scratch.matrices)[lane_id()] = __ldg(table + lane_id());
  }
  __syncwarp();
  if (lane_id() != 0) return;
  const DeviceMatrix& matrix = scratch.matrices[task.matrix];
  const int first_block = task.part * stage.part_blocks;
  const int blocks = min(stage.part_blocks, matrix.blocks - first_block);
  const auto start = [&](int slice) {
    return quick_div(quick_div(matrix.tiles, stage.granule()) * slice + task.slices - 1, task.slices) * stage.granule();
  };
  share = {.product = task.matrix,
           .part = task.part,
           .first_block = first_block,
           .blocks = blocks,
           .first_tile = start(task.slice),
           .tiles = start(task.slice + 1) - start(task.slice),
           .writes = task.use == 0 && task.matrix == kExpertGate && task.slice == 0,
           .groups = quick_div(kStepWarps, max(blocks, 1))};
  const Source& to = stage.down ? stage.out : stage.inner;
  const int part = stage.down ? task.use * stage.parts + task.part : task.part;
  const int within = stage.down ? 0 : (2 * task.use + task.matrix) * stage.inner_blocks * kBlock;
  scratch.out = to.values + part * to.part_stride + task.row * to.stride + within + share.first_tile * kTile;
  scratch.weight = route.weight;
}

__device__ __forceinline__ void store_round(const ExpertStage& stage, const Share& share, int start,
                                            ExpertScratch& scratch) {
  const int at = 4 * threadIdx.x;
  static_assert(kRoundTiles * kTile <= 4 * kStepThreads);
  if (at >= share.round_tiles(start) * kTile) return;
  auto& sums = scratch.product.sums;
  float4 four = make_float4(sums[at][0], sums[at + 1][0], sums[at + 2][0], sums[at + 3][0]) * scratch.product.unit[0];
  sums[at][0] = sums[at + 1][0] = sums[at + 2][0] = sums[at + 3][0] = 0;
  if (stage.down) {
    const int block = ((share.first_tile + start) * kTile + at) / kBlock;
    four = finish_expert(scratch.matrices[kExpertDown], four, block, share.part == 0) * scratch.weight;
  }
  __stcg(reinterpret_cast<float4*>(scratch.out + start * kTile + at), four);
}

__device__ __forceinline__ void run_task(const ExpertStage& stage, const StepView& step, const ExpertTask& task,
                                         WeightRing ring, ExpertScratch& scratch) {
  const int warp = warp_id();
  const bool shared = task.use == stage.routing.chosen;
  if (!stage.down && !shared) choose_experts<2>(stage, task.row, scratch.routing);
  if (warp == 0) {
    const auto chosen = [&] { return Route{shared ? stage.routing.experts : scratch.routing.experts[task.use]}; };
    look_up(stage, task, stage.down ? load_route(stage, task.row, task.use) : chosen(), scratch);
  }
  __syncthreads();
  const Share& share = scratch.share;
  if (uniform(share.tiles) == 0) return;
  if (uniform(share.blocks) <= 0) {  // A narrower expert has fewer parts.
    for (int i = threadIdx.x; i < share.tiles * kTile; i += kStepThreads) __stcg(scratch.out + i, 0.0F);
    return;
  }

  const DeviceMatrix& matrix = scratch.matrices[task.matrix];
  const float largest_weight = __ldg(matrix.largest);
  if (warp < share.blocks) {
    const int block = share.first_block + warp;
    const auto input = [&] {
      return stage.down ? expert_activation<2>(stage, scratch.matrices, task.row, task.use, block)
                        : evaluate<2>(stage.feed, step, task.row, block, share.writes != 0);
    };
    stage_input(matrix, block, input, scratch.product.inputs[warp][0]);
  }
  ring.resume();
  ring.refill(share.warp_span(matrix, 0, warp));
  ring.pause();
  multiply_share<false>(matrix, largest_weight, share, 1, ring, scratch.product,
                        [&](int start) { store_round(stage, share, start, scratch); });
}

__device__ __forceinline__ void run_stage(const ExpertStage& stage, const StepView& step, WeightRing ring,
                                          ExpertScratch& scratch) {
  const int rows = uniform(rows_of(stage.feed, step));
  const int tasks = rows == 0 ? 0 : uniform(stage.tasks(rows, stage.slices[rows - 1]));
  for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
    if (index != blockIdx.x) __syncthreads();
    if (const ExpertTask task(stage, rows, index); uniform(task.row) < rows) {
      run_task(stage, step, task, ring, scratch);
      continue;
    }
    const int row = tasks - 1 - index;
    choose_experts<2>(stage, row, scratch.routing);
    if (warp_id() == 0) store_routes<2>(stage, row, scratch.routing);
  }
  if (uniform(int{stage.down}) != 0) ring.pass_hold();
}

}  // namespace trelliq::cuda
