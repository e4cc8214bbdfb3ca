#pragma once

// The running softmax of a tile of queries, which takes kKeys keys at a time.

#include "backends/cache_format.hpp"
#include "backends/cuda/source.cuh"

namespace trelliq::cuda {

/// One warp's 16 queries. Lane 4g + t has queries g and g + 8, called its two sides.
template <int kDim, int kKeys>
struct QueryRows {
  uint4 queries[kDim / 16];
  float out[kDim / 8][4] = {};
  float scores[kKeys / 8][4];
  float best[2] = {kNoScore, kNoScore};
  float total[2] = {};

  /// Before mask().
  __device__ __forceinline__ void cap(const ScoreCap& cap) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = capped(scores[i / 4][i % 4], cap);
  }

  /// Keeps the scores of the staged keys from `first` to `last`.
  __device__ __forceinline__ void mask(int side, int first, int last) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      if (key < first || key > last) scores[i / 2][2 * side + i % 2] = -INFINITY;
    }
  }

  /// Turns scores into weights relative to the best so far. Returns what `out` must then be rescaled by.
  __device__ __forceinline__ float weigh(int side, float scale) {
    float highest = -INFINITY;
#pragma unroll
    for (const auto& four : scores) highest = fmaxf(highest, fmaxf(four[2 * side], four[2 * side + 1]));
    highest = fmaxf(best[side], warp_max<4>(highest) * scale);
    const float decay = fast_exp2(best[side] - highest);
    best[side] = highest;
    total[side] *= decay;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      float& score = scores[i / 2][2 * side + i % 2];
      score = fast_exp2(score * scale - highest);
      total[side] += score;
    }
    return decay;
  }

  __device__ __forceinline__ void rescale(int side, float decay) {
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) out[i / 2][2 * side + i % 2] *= decay;
  }

  /// The MMA operand for 16 keys from this one on.
  __device__ __forceinline__ uint4 weights(int key) const {
    const float* early = scores[key / 8];
    const float* late = scores[key / 8 + 1];
    return {pack_halves(early[0], early[1]), pack_halves(early[2], early[3]), pack_halves(late[0], late[1]),
            pack_halves(late[2], late[3])};
  }

  /// After the last keys.
  __device__ __forceinline__ void add_sink(int side, float sink) {
    total[side] += lane_id() % 4 == 0 ? fast_exp2(sink * kLog2E - best[side]) : 0;
  }

  /// Stores a side's result at `to`, unless that is null. The whole warp must call it.
  __device__ __forceinline__ void store(int side, float* to, int head_dim) const {
    const float inverse = 1 / warp_sum<4>(total[side]);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const int channel = 8 * i + 2 * (lane_id() % 4);
      if (to == nullptr || channel >= head_dim) continue;
      reinterpret_cast<float2&>(to[channel]) = {out[i][2 * side] * inverse, out[i][2 * side + 1] * inverse};
    }
  }
};

/// The operands of two MMAs, for 16 keys by 16 channels. keys(key, channel) points at eight halves in shared memory.
template <class Keys>
__device__ __forceinline__ uint4 load_keys(int key, int channel, const Keys& keys) {
  const int lane = lane_id();
  return load_matrices<false>(keys(key + lane / 16 * 8 + lane % 8, channel + lane / 8 % 2 * 8));
}

/// A warp's sets of queries share each load.
template <int kDim, int kKeys, int kSets, class Keys>
__device__ __forceinline__ void score_keys(QueryRows<kDim, kKeys> (&sets)[kSets], const Keys& keys) {
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) {
#pragma unroll
    for (auto& rows : sets) rows.scores[i / 4][i % 4] = 0;
  }
#pragma unroll
  for (int channel = 0; channel < kDim; channel += 16) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const uint4 k = load_keys(key, channel, keys);
#pragma unroll
      for (auto& rows : sets) {
        mma(rows.scores[key / 8], rows.queries[channel / 16], k.x, k.y);
        mma(rows.scores[key / 8 + 1], rows.queries[channel / 16], k.z, k.w);
      }
    }
  }
}

/// Turns the scores into weights. Far into a prompt few keys beat a query's best, so rescaling is mostly skipped.
template <int kDim, int kKeys, int kSets>
__device__ __forceinline__ void weigh_scores(QueryRows<kDim, kKeys> (&sets)[kSets], float scale) {
  float decays[2 * kSets];
  bool changed = false;
#pragma unroll
  for (int i = 0; i < 2 * kSets; ++i) {
    decays[i] = sets[i / 2].weigh(i % 2, scale);
    changed = changed || decays[i] != 1;
  }
  if (__ballot_sync(kAllLanes, changed) == 0) return;
#pragma unroll
  for (int i = 0; i < 2 * kSets; ++i) sets[i / 2].rescale(i % 2, decays[i]);
}

/// `values` is as load_keys()'s `keys`.
template <int kDim, int kKeys, int kSets, class Values>
__device__ __forceinline__ void mix_values(QueryRows<kDim, kKeys> (&sets)[kSets], const Values& values) {
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
    uint4 weights[kSets];
#pragma unroll
    for (int set = 0; set < kSets; ++set) weights[set] = sets[set].weights(key);
#pragma unroll
    for (int channel = 0; channel < kDim; channel += 16) {
      const uint4 v = load_matrices<true>(values(key + lane_id() % 16, channel + lane_id() / 16 * 8));
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        mma(sets[set].out[channel / 8], weights[set], v.x, v.y);
        mma(sets[set].out[channel / 8 + 1], weights[set], v.z, v.w);
      }
    }
  }
}

/// Undoes the cache's rotation of groups. Channel 8i + 2t + e is out[i][e], so three of the five steps stay within a
/// lane.
template <int kDim>
__device__ __forceinline__ void rotate_back(float (&out)[kDim / 8][4]) {
  const auto turn = [](float& low, float& high) {
    const float sum = low + high;
    high = low - high;
    low = sum;
  };
#pragma unroll
  for (int i = 0; i < kDim / 2; ++i) {
    float& own = out[i / 4][i % 4];
    own = butterfly(butterfly(own, 1), 2) * kGroupHadamardScale;
  }
#pragma unroll
  for (int distance = 1; distance <= 8; distance *= distance == 1 ? 4 : 2) {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      if ((i & distance) == 0) turn(out[i / 4][i % 4], out[(i + distance) / 4][(i + distance) % 4]);
    }
  }
}

}  // namespace trelliq::cuda
