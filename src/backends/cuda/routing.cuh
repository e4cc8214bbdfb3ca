#pragma once

// What both paths through the experts share.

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

struct RoutingScratch {
  alignas(16) unsigned ranks[kMaxExperts];
  int experts[kMaxChosenExperts];  ///< Best first.
};

/// A thread block routes a row. Each expert has a thread, which counts those that beat it.
template <int kEagerParts>
__device__ __forceinline__ void choose_experts(const ExpertStage& stage, int row, RoutingScratch& scratch) {
  const int experts = stage.routing.experts;
  const int own = threadIdx.x;
  if (const int block = warp_id(); block * kBlock < experts) {
    const float4 logits = SourceRead<kEagerParts>(stage.router, row, block).finish();
    const auto rank = [&](int i) { return 4 * own + i < experts ? rank_of(channel_of(logits, i)) : 0; };
    reinterpret_cast<uint4*>(scratch.ranks)[own] = {rank(0), rank(1), rank(2), rank(3)};
  }
  __syncthreads();
  if (const int warp_first = warp_id() * kWarpSize; warp_first < experts) {
    // The lower number wins a tie.
    const unsigned rank = scratch.ranks[own];
    int ahead = __popc(__match_any_sync(kAllLanes, rank) & ((1U << lane_id()) - 1));
    for (int first = 0; first < experts; first += kWarpSize) {
      const unsigned bar = first < warp_first ? rank - 1 : rank;
#pragma unroll
      for (int i = 0; i < kWarpSize; i += 4) {
        const uint4 others = reinterpret_cast<const uint4&>(scratch.ranks[first + i]);
        ahead += (others.x > bar) + (others.y > bar) + (others.z > bar) + (others.w > bar);
      }
    }
    if (own < experts && ahead < stage.routing.chosen) scratch.experts[ahead] = own;
  }
  __syncthreads();
}

/// Then one warp weighs the row's uses, and stores them.
template <int kEagerParts>
__device__ __forceinline__ void store_routes(const ExpertStage& stage, int row, const RoutingScratch& scratch) {
  const Routing& routing = stage.routing;
  const float highest = logit_of(scratch.ranks[scratch.experts[0]]);
  const auto odds = [&](int expert) { return expf(logit_of(scratch.ranks[expert]) - highest); };
  const bool chosen = lane_id() < routing.chosen;
  const int expert = chosen ? scratch.experts[lane_id()] : routing.experts;
  const float own = chosen ? odds(expert) : 0;
  float total = routing.renormalize ? own : 0;
  for (int other = lane_id(); !routing.renormalize && other < routing.experts; other += kWarpSize) total += odds(other);
  total = warp_sum(total);
  const bool gated = stage.shared_gate.parts > 0;
  const float gate = gated ? sigmoid(gather_one<kEagerParts>(stage.shared_gate, row, stage.shared_gate_channel)) : 1;
  if (lane_id() < stage.uses) stage.routes[row * stage.uses + lane_id()] = {expert, chosen ? own / total : gate};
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
