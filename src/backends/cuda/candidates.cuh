#pragma once

// The Candidates of backends/sampling.hpp, for a whole thread block: every thread calls each method, and gets the same
// result. The logits stay in global memory, and each block of 128 has its best one in shared memory.

#include <cfloat>

#include "backends/cuda/warp.cuh"
#include "backends/sampling.hpp"
#include "models/spec.hpp"

namespace trelliq::cuda {

constexpr int kDrawWarps = 32;
constexpr int kDrawThreads = kDrawWarps * kWarpSize;
constexpr int kBins = 256;

struct CandidateMemory {
  float block_best[kMaxVocabulary / kBlock];
  unsigned bins[kBins][2];  // 64-bit sums in two words, since only 32-bit atomics are native here.
  uint64_t exchange[kDrawWarps];
  uint64_t needed;
  uint32_t prefix;
};

/// Lane i gets warp i's value.
template <class T>
__device__ __forceinline__ T from_each_warp(T value, CandidateMemory& memory) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  __syncthreads();
  if (lane_id() == 0) memcpy(memory.exchange + threadIdx.x / kWarpSize, &value, sizeof value);
  __syncthreads();
  memcpy(&value, memory.exchange + lane_id(), sizeof value);
  return value;
}

__device__ __forceinline__ Leader warp_leader(Leader leader) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    leader.offer(__shfl_xor_sync(kAllLanes, leader.score, distance),
                 __shfl_xor_sync(kAllLanes, leader.token, distance));
  }
  return leader;
}

__device__ __forceinline__ Leader block_leader(Leader leader, CandidateMemory& memory) {
  return warp_leader(from_each_warp(warp_leader(leader), memory));
}

class Candidates {
 public:
  /// Only the latest one made on `memory` may be used.
  template <class BestOf>
  __device__ Candidates(float* logits, int drawable, CandidateMemory& memory, const BestOf& best_of)
      : logits_(logits), drawable_(drawable), blocks_(ceil_div(drawable, kBlock)), memory_(memory) {
    float best = -INFINITY;
    for (int block = threadIdx.x; block < blocks_; block += kDrawThreads) {
      best = fmaxf(best, memory.block_best[block] = best_of(block));
    }
    best_ = warp_max(from_each_warp(warp_max(best), memory));
  }

  __device__ float best() const { return best_; }

  __device__ void keep_from(float floor) { floor_ = fmaxf(floor_, floor); }

  __device__ void keep_top(int count) {
    const auto needed = [count](uint64_t total) { return total < static_cast<uint64_t>(count) ? total : count; };
    if (count <= blocks_) {
      keep_from(select(
          [&](const auto& weigh) {
            for (int block = threadIdx.x; block < blocks_; block += kDrawThreads) weigh(memory_.block_best[block], 1);
          },
          needed));
    }
    keep_from(cut([](float logit) { return logit; }, [](float) { return 1; }, needed));
  }

  template <class Weight>
  __device__ uint64_t sum(const Weight& weight) const {
    const auto across_lanes = [](uint64_t value) {
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(kAllLanes, value, distance);
      return value;
    };
    uint64_t total = 0;
    for_each([&](float logit, TokenId token) { total += weight(logit, token); });
    return across_lanes(from_each_warp(across_lanes(total), memory_));
  }

  template <class Key, class Weight, class Needed>
  __device__ float cut(const Key& key, const Weight& weight, const Needed& needed) const {
    return select([&](const auto& weigh) { for_each([&](float logit, TokenId) { weigh(key(logit), weight(logit)); }); },
                  needed);
  }

  template <class Score>
  __device__ Leader leader(const Score& score) const {
    Leader own;
    for_each([&](float logit, TokenId token) { own.offer(score(logit, token), token); });
    return block_leader(own, memory_);
  }

  template <class Change>
  __device__ void rewrite(const Change& change) {
    for (int block = threadIdx.x; block < blocks_; block += kDrawThreads) {
      if (memory_.block_best[block] < floor_) memory_.block_best[block] = -INFINITY;
    }
    __syncthreads();
    float best = -INFINITY;
    for_each_block([&](int block, float (&logits)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const TokenId token = block * kBlock + 4 * lane_id() + i;
        logits[i] = lives(logits[i], token) ? change(logits[i], token) : -INFINITY;
      }
      store_activations(logits_, block, {logits[0], logits[1], logits[2], logits[3]});
      const float own = warp_max(fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3])));
      if (lane_id() == 0) memory_.block_best[block] = own;
      best = fmaxf(best, own);
    });
    best_ = warp_max(from_each_warp(best, memory_));
    floor_ = -FLT_MAX;
  }

  template <class Change>
  __device__ void edit(const DrawStep& step, const Change& change) {
    const auto same = [](float logit, TokenId) { return logit; };
    if (floor_ > -FLT_MAX) rewrite(same);  // Or a token that is pushed below the floor would drop out.
    for (int i = threadIdx.x; i < step.count; i += kDrawThreads) {
      const Edit edit = step.edits[i];
      if (edit.token >= drawable_ || memory_.block_best[edit.token / kBlock] < floor_) continue;
      const float logit = __ldcg(logits_ + edit.token);
      if (logit >= floor_) __stcg(logits_ + edit.token, change(logit, edit.amount));
    }
    __syncthreads();
    rewrite(same);
  }

 private:
  /// Maps floats to integers of the same order, and back.
  static __device__ uint32_t to_ordered(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0F);  // The addition makes -0 equal 0.
    return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
  }

  static __device__ float from_ordered(uint32_t key) {
    return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
  }

  __device__ bool lives(float logit, TokenId token) const { return token < drawable_ && logit >= floor_; }

  /// A warp calls use(block, this lane's four logits) for each block that has a candidate.
  template <class Use>
  __device__ void for_each_block(const Use& use) const {
    for (int base = 0; base < blocks_; base += kDrawThreads) {
      // Likely tokens cluster, so neighbouring blocks go to different warps.
      const int own = base + lane_id() * kDrawWarps + warp_;
      unsigned left = __ballot_sync(kAllLanes, own < blocks_ && memory_.block_best[own] >= floor_);
      __syncwarp();
      for (; left != 0; left &= left - 1) {
        const int block = base + (__ffs(left) - 1) * kDrawWarps + warp_;
        const float4 four = load_activations(logits_, block);
        float logits[4] = {four.x, four.y, four.z, four.w};
        use(block, logits);
      }
    }
  }

  /// Calls use(logit, token) for each candidate, in one thread.
  template <class Use>
  __device__ void for_each(const Use& use) const {
    for_each_block([&](int block, float (&logits)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const TokenId token = block * kBlock + 4 * lane_id() + i;
        if (lives(logits[i], token)) use(logits[i], token);
      }
    });
  }

  /// The highest value such that those at or above it weigh needed(total weight), found a byte of its bits at a time.
  /// visit(weigh) must call weigh(value, weight) for every value.
  template <class Visit, class Needed>
  __device__ float select(const Visit& visit, const Needed& needed) const {
    uint32_t prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < 2 * kBins) memory_.bins[threadIdx.x / 2][threadIdx.x % 2] = 0;
      __syncthreads();
      visit([&](float value, uint64_t weight) {
        const uint32_t key = to_ordered(value) >> shift;
        if (key >> 8 != prefix) return;
        unsigned* bin = memory_.bins[key % kBins];
        const auto low = static_cast<unsigned>(weight);
        const unsigned high = static_cast<unsigned>(weight >> 32) + (atomicAdd(bin, low) > ~low ? 1 : 0);
        if (high != 0) atomicAdd(bin + 1, high);
      });
      __syncthreads();
      if (warp_ == 0) choose_bin(prefix, shift == 24, needed);
      __syncthreads();
      prefix = memory_.prefix;
    }
    return from_ordered(prefix);
  }

  /// One warp walks down the bins, eight to a lane, to the one in which the needed weight is reached.
  template <class Needed>
  __device__ void choose_bin(uint32_t prefix, bool first_byte, const Needed& needed) const {
    const int top = kBins - 1 - 8 * lane_id();
    const auto weight = [&](int bin) { return uint64_t{memory_.bins[bin][1]} << 32 | memory_.bins[bin][0]; };
    uint64_t own = 0;
    for (int i = 0; i < 8; ++i) own += weight(top - i);
    uint64_t through = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t above = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_id() >= distance) through += above;
    }
    const uint64_t total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    uint64_t left = first_byte ? needed(total) : memory_.needed;
    __syncwarp();
    if (through < left || through - own >= left) return;
    left -= through - own;
    int bin = top;
    while (weight(bin) < left) left -= weight(bin--);
    memory_.needed = left;
    memory_.prefix = prefix << 8 | bin;
  }

  float* logits_;
  int drawable_;
  int blocks_;
  CandidateMemory& memory_;
  int warp_ = warp_id();
  float best_;
  float floor_ = -FLT_MAX;  // Logits below it have dropped out, though they are still there.
};

}  // namespace trelliq::cuda
