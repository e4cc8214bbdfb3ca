#pragma once

// Experts in the step kernel. A task is one matrix of one row's use: a part of its inputs, and a slice of its outputs.
// Each thread block routes the rows of its tasks for itself, which is quicker than a barrier would be. In the second
// stage it still knows the routes, so it fetches the weights while it waits for their input.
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
  int row;
  int use;
  Route routes[kStepRows][kMaxChosenExperts + 1];
  bool ends_experts;  ///< Whether the task is this thread block's last in the second stage.
  int routed_rows;    ///< A bit for each.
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

/// This lane's part of an expert's matrices.
__device__ __forceinline__ uint2 look_up(const ExpertStage& stage, int expert) {
  constexpr int kWords = sizeof(ExpertScratch::matrices) / sizeof(uint2);
  static_assert(kWords <= kWarpSize);
  return __ldg(reinterpret_cast<const uint2*>(stage.matrices + expert * kExpertMatrices) + min(lane_id(), kWords - 1));
}

/// Thread blocks share out fetching the routed experts' entries to L2: the chosen ones' are the first link of a chain
/// of loads.
__device__ __forceinline__ void prefetch_table(const ExpertStage& stage) {
  const int at = 128 * (threadIdx.x * gridDim.x + blockIdx.x);
  if (at < stage.routing.experts * sizeof(ExpertScratch::matrices))
    prefetch_to_l2(reinterpret_cast<const std::byte*>(stage.matrices) + at);
}

/// One warp of each task in the first stage fetches its share of the scales that the second starts by reading.
__device__ __forceinline__ void prefetch_down_scales(const DeviceMatrix* matrices, const ExpertTask& task) {
  const DeviceMatrix& down = matrices[kExpertDown];
  const uint16_t* own = matrices[task.matrix].output_scales;
  const int at = 64 * (lane_id() * task.slices + task.slice);
  if (own != nullptr && at < down.blocks * kBlock) prefetch_to_l2(own + at);
  if (down.input_scales != nullptr && at < down.blocks * kBlock) prefetch_to_l2(down.input_scales + at);
  if (lane_id() == 0) prefetch_to_l2(down.largest);
}

/// One warp keeps what it has looked up, and works out the task's Share.
__device__ __forceinline__ void find_share(const ExpertStage& stage, const ExpertTask& task, uint2 looked_up,
                                           ExpertScratch& scratch) {
  Share& share = scratch.share;
  if (lane_id() < sizeof scratch.matrices / sizeof(uint2))
    reinterpret_cast<uint2*>(scratch.matrices)[lane_id()] = looked_up;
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
           .groups = quick_div(kStepWarps, max(blocks, 1))};
  const Source& to = stage.down ? stage.out : stage.inner;
  const int part = stage.down ? task.use * stage.parts + task.part : task.part;
  const int within = stage.down ? 0 : (2 * task.use + task.matrix) * stage.inner_blocks * kBlock;
  scratch.row = task.row;
  scratch.use = task.use;
  scratch.out = to.values + part * to.part_stride + task.row * to.stride + within + share.first_tile * kTile;
}

__device__ __forceinline__ void store_round(const ExpertStage& stage, int start, ExpertScratch& scratch) {
  const Share& share = scratch.share;
  const int at = 4 * threadIdx.x;
  static_assert(kRoundTiles * kTile <= 4 * kStepThreads);
  if (at >= share.round_tiles(start) * kTile) return;
  auto& sums = scratch.product.sums;
  float4 four = make_float4(sums[at][0], sums[at + 1][0], sums[at + 2][0], sums[at + 3][0]) * scratch.product.unit[0];
  sums[at][0] = sums[at + 1][0] = sums[at + 2][0] = sums[at + 3][0] = 0;
  if (stage.down) {
    const int block = ((share.first_tile + start) * kTile + at) / kBlock;
    four = finish_expert(scratch.matrices[kExpertDown], four, block, share.part == 0) *
           scratch.routes[scratch.row][scratch.use].weight;
  }
  __stcg(reinterpret_cast<float4*>(scratch.out + start * kTile + at), four);
}

/// Returns the task's expert. Its Route is there after the next __syncthreads().
__device__ __forceinline__ int route(const ExpertStage& stage, const ExpertTask& task, ExpertScratch& scratch) {
  Route* routes = scratch.routes[task.row];
  const bool weighs = warp_id() == kStepWarps - 1;
  if (uniform(int{task.use == stage.routing.chosen}) != 0) {
    if (stage.down && weighs) {
      const Route shared = shared_route<2>(stage, task.row);
      if (lane_id() == 0) routes[task.use] = shared;
    }
    return stage.routing.experts;
  }
  if (uniform(scratch.routed_rows >> task.row & 1) != 0) return routes[task.use].expert;
  choose_experts<2>(stage, task.row, scratch.routing);
  if (weighs) {
    const Route chosen = weigh_choices(stage, scratch.routing);
    if (lane_id() < stage.routing.chosen) routes[lane_id()] = chosen;
    if (lane_id() == 0) scratch.routed_rows |= 1 << task.row;
  }
  return scratch.routing.experts[task.use];
}

/// A last task of one round lets the ring's list go on early, so that the next product's weights arrive during it.
__device__ __forceinline__ bool passes_early(const ExpertScratch& scratch) {
  return uniform(int{scratch.ends_experts && scratch.share.tiles <= kRoundTiles}) != 0;
}

/// Returns whether it has done that.
template <class Wait>
__device__ __forceinline__ bool run_task(const ExpertStage& stage, const StepView& step, const ExpertTask& task,
                                         WeightRing& ring, ExpertScratch& scratch, WaitOnce<Wait>& wait) {
  const int warp = warp_id();
  const bool down = uniform(int{stage.down}) != 0;
  const int block = task.part * stage.part_blocks + warp;
  const Feed& feed = stage.feed;
  const bool feeds = !down && warp < stage.part_blocks && block < feed.blocks;
  float4 input = {};
  float4 norm_weight = {1, 1, 1, 1};
  if (!down) {
    prefetch_table(stage);
    if (feeds && feed.norm_weight != nullptr) norm_weight = load_floats(feed.norm_weight, block);
    wait();
    if (feeds) input = load_activations(feed.a.values + task.row * feed.a.stride, block);
  }
  const int expert = route(stage, task, scratch);
  const uint2 looked_up = warp == 0 ? look_up(stage, expert) : uint2{};
  if (feeds && task.use == 0 && task.matrix == kExpertGate && task.slice == 0) keep(feed, task.row, block, input);
  input = input * norm_weight;
  if (warp == 0) find_share(stage, task, looked_up, scratch);
  __syncthreads();
  const Share& share = scratch.share;
  if (uniform(share.tiles) == 0) return false;
  if (uniform(share.blocks) <= 0) {  // A narrower expert has fewer parts.
    wait();
    for (int i = threadIdx.x; i < share.tiles * kTile; i += kStepThreads) __stcg(scratch.out + i, 0.0F);
    return false;
  }

  // The scales go ahead of the weights, or they would queue behind them.
  const DeviceMatrix& matrix = scratch.matrices[task.matrix];
  const bool stages = uniform(int{warp < share.blocks}) != 0;
  const InputFormat format(matrix, stages ? block : 0);
  const ExpertActivation activation(stage, scratch.matrices, task.use, down && stages ? block : 0);
  if (down && matrix.output_scales != nullptr && threadIdx.x < share.tiles) {
    prefetch_to_l2(matrix.output_scales + (share.first_tile + threadIdx.x) * kTile);
  }
  ShareProduct work(matrix, share, ring, scratch.product);
  ring.resume();
  ring.give(share.warp_span(matrix, 0, warp, ring.slot_bytes()));
  if (passes_early(scratch)) ring.pass_hold();
  wait();
  if (stages) stage_input(format, down ? activation.read<2>(scratch.row) : input, scratch.product.inputs[warp][0]);
  ring.top_up();
  if (!down && warp == kStepWarps - 1) prefetch_down_scales(scratch.matrices, task);
  work.run<false>([&](int start) { store_round(stage, start, scratch); });
  return passes_early(scratch);
}

__device__ __forceinline__ int count_expert_tasks(const ExpertStage& stage, const StepView& step) {
  const int rows = rows_of(stage.feed, step);
  return uniform(rows == 0 ? 0 : stage.tasks(rows, stage.slices[rows - 1]));
}

/// Task `index`, if there is one. Each thread block calls it at least once, with its own number.
template <class Wait>
__device__ __forceinline__ void run_expert_task(const ExpertStage& stage, const StepView& step, int index,
                                                WeightRing ring, ExpertScratch& scratch, WaitOnce<Wait>& wait) {
  const int tasks = count_expert_tasks(stage, step);
  if (index != blockIdx.x) __syncthreads();
  if (index == blockIdx.x && !stage.down && threadIdx.x == 0) scratch.routed_rows = 0;
  if (threadIdx.x == 0) scratch.ends_experts = stage.down && index + gridDim.x >= tasks;
  if (index < tasks && run_task(stage, step, ExpertTask(stage, rows_of(stage.feed, step), index), ring, scratch, wait))
    return;
  wait();
  if (uniform(int{scratch.ends_experts}) == 0) return;
  ring.resume();
  ring.pass_hold();
  ring.top_up();
  ring.pause();
}

}  // namespace trelliq::cuda
