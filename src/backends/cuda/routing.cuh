#pragma once

// What both paths through the experts share, as functions of one warp on one row.

#include <climits>

#include "backends/cuda/expert_stage.hpp"
#include "backends/cuda/source.cuh"

namespace trelliq::cuda {

static_assert(kMaxChosenExperts < kWarpSize, "Each use has a lane.");

/// Unsigned numbers that order as the floats do. They are never 0, so that even NaNs choose experts that exist.
__device__ __forceinline__ unsigned rank_of(float logit) {
  const unsigned bits = __float_as_uint(logit + 0.0F);
  return max(static_cast<int>(bits) < 0 ? ~bits : bits | 0x80000000U, 1U);
}

__device__ __forceinline__ float logit_of(unsigned rank) {
  return __uint_as_float(static_cast<int>(rank) < 0 ? rank & 0x7FFFFFFFU : ~rank);
}

/// Lane u gets the row's use u. It takes routers of up to kBlocks blocks.
template <int kBlocks>
__device__ __forceinline__ Route choose_experts(const ExpertStage& stage, int row) {
  const Routing& routing = stage.routing;
  const auto expert_at = [](int i) { return i / 4 * kBlock + 4 * lane_id() + i % 4; };
  unsigned ranks[4 * kBlocks];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const float4 logits =
        block * kBlock < routing.experts ? SourceRead<2>(stage.router, row, block).finish() : float4{};
#pragma unroll
    for (int i = 4 * block; i < 4 * block + 4; ++i) {
      ranks[i] = expert_at(i) < routing.experts ? rank_of(channel_of(logits, i % 4)) : 0;
    }
  }

  int expert = routing.experts;
  float logit = -INFINITY;
  for (int use = 0; use < routing.chosen; ++use) {
    unsigned best = 0;
    int place = 0;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      if (ranks[i] > best) place = i;
      best = max(best, ranks[i]);
    }
    const unsigned top = __reduce_max_sync(kAllLanes, best);
    const int winner = __reduce_min_sync(kAllLanes, best == top ? expert_at(place) : INT_MAX);
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) ranks[i] = expert_at(i) == winner ? 0 : ranks[i];
    if (lane_id() == use) expert = winner, logit = logit_of(top);
  }

  const float highest = uniform(logit);
  const float weight = expf(logit - highest);
  float total = weight;
  if (!routing.renormalize) {
#pragma unroll
    for (const unsigned rank : ranks) total += rank != 0 ? expf(logit_of(rank) - highest) : 0;
  }
  total = warp_sum(total);
  return {expert, lane_id() < routing.chosen ? weight / total : 1};
}

__device__ __forceinline__ Route choose_experts(const ExpertStage& stage, int row) {
  constexpr int kMostBlocks = kMaxExperts / kBlock;
  if (stage.routing.experts <= kMostBlocks / 2 * kBlock) return choose_experts<kMostBlocks / 2>(stage, row);
  return choose_experts<kMostBlocks>(stage, row);
}

/// Gives the shared expert its weight, and stores the row's routes.
__device__ __forceinline__ void store_routes(const ExpertStage& stage, int row, Route own) {
  if (stage.shared_gate.parts > 0) {
    const float gate = sigmoid(gather_one<2>(stage.shared_gate, row, stage.shared_gate_channel));
    if (lane_id() == stage.routing.chosen) own.weight = gate;
  }
  if (lane_id() < stage.uses) stage.routes[row * stage.uses + lane_id()] = own;
}

__device__ __forceinline__ Route load_route(const ExpertStage& stage, int row, int use) {
  const int2 bits = __ldcg(reinterpret_cast<const int2*>(stage.routes + row * stage.uses + use));
  return {bits.x, __int_as_float(bits.y)};
}

/// A block of down's input. `matrices` are the expert's.
template <int kEagerParts>
__device__ __forceinline__ float4 expert_activation(const ExpertStage& stage, const DeviceMatrix* matrices, int row,
                                                    int use, int block) {
  const auto source_of = [&](int which) {
    Source source = stage.inner;
    source.values += (2 * use + which) * stage.inner_blocks * kBlock;
    source.scales = matrices[which].output_scales;
    source.bias = matrices[which].bias;
    return source;
  };
  const Source sources[2] = {source_of(kExpertGate), source_of(kExpertUp)};
  SourceRead<kEagerParts> gate(sources[0], row, block);
  SourceRead<kEagerParts> up(sources[1], row, block);
  return activate(stage.activation, gate.finish()) * up.finish();
}

/// A block of down's result, from its sums. Of several parts, one is `biased`.
__device__ __forceinline__ float4 finish_expert(const DeviceMatrix& down, float4 sums, int block, bool biased) {
  if (down.output_scales != nullptr) sums = hadamard(sums) * unpack_halves(load_halves(down.output_scales, block));
  return biased && down.bias != nullptr ? sums + load_floats(down.bias, block) : sums;
}

}  // namespace trelliq::cuda
