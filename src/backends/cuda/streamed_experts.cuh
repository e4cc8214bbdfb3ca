#pragma once

// Experts in the step kernel. A task is one matrix of one row's use: a part of its inputs, and a slice of its outputs.
// Each of the first stage's tasks routes its row for itself, which is quicker than a barrier would be.
//
// Roofline: the chosen experts' bytes, for each row. With small experts, the chain of loads that finds them.

#include "backends/cuda/routing.cuh"
#include "backends/cuda/streamed_product.cuh"

namespace trelliq::cuda {

struct ExpertScratch {
  ProductScratch product;
  DeviceMatrix matrices[kExpertMatrices];
  Share share;
  float weight;
};

/// As a WeightRing, for weights that aren't known until the step runs: they are fetched ahead only into L2, so the ring
/// meanwhile keeps the next product's.
class DirectWeights {
 public:
  __device__ __forceinline__ DirectWeights(const DeviceMatrix& matrix, const Share& share)
      : matrix_(matrix), share_(share) {
    seek(0);
  }

  __device__ __forceinline__ void resume(int start) {
    if (start > 0) seek(start);
  }

  __device__ __forceinline__ void pause() const {}
  __device__ __forceinline__ const std::byte* acquire() const { return span_.from; }

  __device__ __forceinline__ void release() {
    prefetch(kAheadBytes);
    span_.from += span_.chunk;
    span_.bytes -= span_.chunk;
  }

 private:
  static constexpr int kAheadBytes = 8 * kSlotBytes;

  __device__ __forceinline__ void seek(int start) {
    span_ = share_.warp_span(matrix_, start, warp_id());
    for (int ahead = 0; ahead < min(kAheadBytes, span_.bytes); ahead += kSlotBytes) prefetch(ahead);
  }

  __device__ __forceinline__ void prefetch(int ahead) const {
    const int at = ahead + lane_id() * (kSlotBytes / kWarpSize);
    if (at < span_.bytes) prefetch_to_l2(span_.from + at);
  }

  const DeviceMatrix& matrix_;
  const Share& share_;
  Span span_;
};

class ExpertTask {
 public:
  /// Tasks are numbered [row][use][matrix][part][slice].
  __device__ __forceinline__ ExpertTask(const ExpertStage& stage, int index, int slices, ExpertScratch& scratch)
      : stage_(stage), scratch_(scratch) {
    const auto take = [&](int count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    const int slice = take(slices);
    part_ = take(stage.parts());
    which_ = stage.first_matrix() + take(stage.matrices_in_stage());
    use_ = take(stage.uses);
    row_ = index;
    if (warp_id() == 0) look_up(slice, slices);
    __syncthreads();
  }

  __device__ __forceinline__ void run(const StepView& step) const {
    const DeviceMatrix& matrix = scratch_.matrices[which_];
    const Share& share = scratch_.share;
    if (share.tiles == 0) return;
    if (share.blocks <= 0) {  // A narrower expert has fewer parts.
      for (int i = threadIdx.x; i < share.tiles * kTile; i += kStepThreads) __stcg(out() + i, 0.0F);
      return;
    }
    const DirectWeights weights(matrix, share);
    const float largest_weight = __ldg(matrix.largest);
    if (const int warp = warp_id(); warp < share.blocks) {
      const int block = share.first_block + warp;
      const auto input = [&] {
        return stage_.down ? expert_activation<2>(stage_, scratch_.matrices, row_, use_, block)
                           : evaluate<2>(stage_.feed, step, row_, block, share.writes != 0);
      };
      stage_input(matrix, block, input, scratch_.product.inputs[warp][0]);
    }
    const auto output = [&](int start) {
      const ProductScratch& product = scratch_.product;
      for (int at = 4 * threadIdx.x; at < share.round_tiles(start) * kTile; at += 4 * kStepThreads) {
        const auto sum = [&](int i) { return product.sums[at + i][0] * product.unit[0]; };
        float4 four = {sum(0), sum(1), sum(2), sum(3)};
        if (stage_.down) {
          const int block = ((share.first_tile + start) * kTile + at) / kBlock;
          four = finish_expert(matrix, four, block, part_ == 0) * scratch_.weight;
        }
        __stcg(reinterpret_cast<float4*>(out() + start * kTile + at), four);
#pragma unroll
        for (int i = 0; i < 4; ++i) scratch_.product.sums[at + i][0] = 0;
      }
    };
    multiply_share(matrix, share, 1, weights, scratch_.product, largest_weight, output);
  }

 private:
  /// The first warp finds the expert's matrices and the task's Share.
  __device__ __forceinline__ void look_up(int slice, int slices) const {
    const bool writes = !stage_.down && use_ == 0 && which_ == kExpertGate && slice == 0;
    const Route own = stage_.down ? load_route(stage_, row_, use_) : choose_experts(stage_, row_);
    const int expert = __shfl_sync(kAllLanes, own.expert, use_);
    static_assert(sizeof scratch_.matrices <= kWarpSize * sizeof(uint2));
    if (lane_id() < sizeof scratch_.matrices / sizeof(uint2)) {
      const auto* table = reinterpret_cast<const uint2*>(stage_.matrices + expert * kExpertMatrices);
      reinterpret_cast<uint2*>(scratch_.matrices)[lane_id()] = __ldg(table + lane_id());
    }
    if (writes && part_ == 0) store_routes(stage_, row_, own);
    __syncwarp();
    if (lane_id() != 0) return;
    const DeviceMatrix& matrix = scratch_.matrices[which_];
    const int first_block = part_ * stage_.part_blocks;
    const int blocks = min(stage_.part_blocks, matrix.blocks - first_block);
    const int granule = stage_.granule();
    const auto start = [&](int of) { return ceil_div(matrix.tiles / granule * of, slices) * granule; };
    scratch_.share = {.first_block = first_block,
                      .blocks = blocks,
                      .first_tile = start(slice),
                      .tiles = start(slice + 1) - start(slice),
                      .writes = writes,
                      .groups = kStepWarps / max(blocks, 1)};
    scratch_.weight = own.weight;
  }

  /// Where the slice's results start.
  __device__ __forceinline__ float* out() const {
    const Source& to = stage_.down ? stage_.out : stage_.inner;
    const int part = stage_.down ? use_ * stage_.parts() + part_ : part_;
    const int within = stage_.down ? 0 : (2 * use_ + which_) * stage_.inner_blocks * kBlock;
    return to.values + part * to.part_stride + row_ * to.stride + within + scratch_.share.first_tile * kTile;
  }

  const ExpertStage& stage_;
  ExpertScratch& scratch_;
  int row_;
  int use_;
  int which_;
  int part_;
};

__device__ __forceinline__ void run_stage(const ExpertStage& stage, const StepView& step, ExpertScratch& scratch) {
  const int rows = rows_of(stage.feed, step);
  if (rows == 0) return;
  const int slices = stage.slices[rows - 1];
  const int tasks = rows * stage.uses * stage.matrices_in_stage() * stage.parts() * slices;
  for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
    if (index != blockIdx.x) __syncthreads();
    ExpertTask(stage, index, slices, scratch).run(step);
  }
}

}  // namespace trelliq::cuda
