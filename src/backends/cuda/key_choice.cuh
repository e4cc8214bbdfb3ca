#pragma once

// An indexer's choice of keys. A thread block takes a row. It lists keys in order as it scores them, and cuts the list
// down to the best whenever it has doubled, so no memory grows with the context.
//
// Roofline: each key's bytes, once for each row and each 16 heads, at the rate of one multiprocessor.

#include "backends/cuda/broad_heads.cuh"
#include "backends/cuda/ranks.cuh"

namespace trelliq::cuda {

struct ChoiceScratch {
  alignas(16) float weights[kMaxHeads];
  int kept_by_warp[kStepWarps];
};
static_assert(kMaxHeads <= kStepWarps * kBlock && kMaxHeads % kBlock == 0);

/// They order as scores do, and then put the earlier key ahead. No two are equal.
__device__ __forceinline__ uint64_t candidate_of(float score, unsigned key) {
  return uint64_t{rank_of(score)} << 32 | ~key;
}

__device__ __forceinline__ unsigned key_of(uint64_t candidate) { return ~static_cast<unsigned>(candidate); }

/// A warp lists the 16 keys from `first` on, but none after the row's own.
template <class Head>
__device__ __forceinline__ void list_keys(const BroadHeads& heads, const StepView& step, int row, int first,
                                          const float* weights, uint64_t* list) {
  const int last = step.rows[row].index;
  const int count = heads.query_heads();
  const int g = lane_id() / 4;
  const BroadSide<Head> keys(heads, 0, false);
  const unsigned places[2] = {place_of(heads, step, row, min(first + g, last)),
                              place_of(heads, step, row, min(first + g + 8, last))};
  const auto query = [&](int head) {
    return heads.attention.queries + (static_cast<size_t>(row) * count + min(head, count - 1)) * keys.dim();
  };
  float sums[4] = {};
#pragma unroll 1
  for (int done = 0; done < count; done += kBroadHeadsPerTask) {
    float scores[2][4] = {};
    score_cached_keys(keys, places, {query(done + g), query(done + g + 8)}, scores);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int side = i / 4;
      const int j = i % 4;
      sums[j] += weights[done + 8 * side + g] * fmaxf(scores[j / 2][2 * side + j % 2], 0);
    }
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      sums[j] += __shfl_xor_sync(kAllLanes, sums[j], distance);
    const int key = 2 * lane_id() + j % 2 + j / 2 * 8;
    if (g == 0 && first + key <= last) list[key] = candidate_of(sums[j], first + key);
  }
}

/// A number that exactly `kept` of the candidates reach, found from its highest bit down.
__device__ __forceinline__ uint64_t find_threshold(const uint64_t* list, int count, int kept) {
  uint64_t threshold = 0;
#pragma unroll 1
  for (int bit = 63, reaching = count; reaching > kept; --bit) {
    const uint64_t tried = threshold | uint64_t{1} << bit;
    int found = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kStepThreads) {
      const int own = first + threadIdx.x;
      found += __syncthreads_count(own < count && list[own] >= tried);
    }
    if (found < kept) continue;
    threshold = tried;
    reaching = found;
  }
  return threshold;
}

/// Moves those that reach it to the front, in their order.
__device__ __forceinline__ void keep_reaching(uint64_t threshold, uint64_t* list, int count, ChoiceScratch& scratch) {
  const int warp = warp_id();
#pragma unroll 1
  for (int first = 0, moved = 0; first < count; first += kStepThreads) {
    const int own = first + threadIdx.x;
    const uint64_t candidate = own < count ? list[own] : 0;
    const bool stays = own < count && candidate >= threshold;
    const unsigned staying = __ballot_sync(kAllLanes, stays);
    if (lane_id() == 0) scratch.kept_by_warp[warp] = __popc(staying);
    const int all = __syncthreads_count(stays);
    const int earlier = __reduce_add_sync(kAllLanes, lane_id() < warp ? scratch.kept_by_warp[lane_id()] : 0);
    if (stays) list[moved + earlier + __popc(staying & ((1U << lane_id()) - 1))] = candidate;
    moved += all;
    __syncthreads();
  }
}

/// Leaves the best keys of a row that has more than are kept at the front of `list`.
__device__ __forceinline__ void list_best_keys(const ChoiceStage& stage, const StepView& step, int row, uint64_t* list,
                                               ChoiceScratch& scratch) {
  const int warp = warp_id();
  if (warp * kBlock < stage.weights.stride)
    own_four(scratch.weights, warp) = SourceRead<2>(stage.weights, row, warp).read();
  __syncthreads();
  const int keys = step.rows[row].index + 1;
#pragma unroll 1
  for (int done = 0, count = 0; done < keys; done += kBroadRoundKeys) {
    if (const int first = done + warp * kTile; first < keys) {
      with_cache_kind<kAnyDim>(stage.heads.attention.format.kind, [&]<class Head>(Head) {
        list_keys<Head>(stage.heads, step, row, first, scratch.weights, list + count + warp * kTile);
      });
    }
    count += min(kBroadRoundKeys, keys - done);
    if (count < 2 * stage.kept && done + kBroadRoundKeys < keys) continue;
    __syncthreads();
    keep_reaching(find_threshold(list, count, stage.kept), list, count, scratch);
    count = stage.kept;
  }
}

__device__ __forceinline__ void run_stage(const ChoiceStage& stage, const StepView& step, Scratch& scratch) {
  uint64_t* list = stage.candidates + static_cast<size_t>(blockIdx.x) * stage.most_candidates();
#pragma unroll 1
  for (int row = blockIdx.x; row < step.counts->rows; row += gridDim.x) {
    const int keys = step.rows[row].index + 1;
    const bool keeps_all = keys <= stage.kept;
    if (!keeps_all) list_best_keys(stage, step, row, list, scratch.as<ChoiceScratch>());
    for (int i = threadIdx.x; i < stage.out_stride; i += kStepThreads) {
      const unsigned key = i >= min(keys, stage.kept) ? 0 : keeps_all ? i : key_of(list[i]);
      __stcg(stage.out + static_cast<size_t>(row) * stage.out_stride + i, static_cast<float>(key));
    }
  }
}

}  // namespace trelliq::cuda
