// Finishes the logits and draws a token, in one launch and one pass over them. A warp sums up each block of 128
// logits, and the thread block that finishes last decides from the summaries. Truncation looks again only at blocks
// that can matter: the k-th highest block maximum is at most the k-th highest logit, so top-k reads about k blocks.
//
// Roofline: launch latency. The logits are a few hundred kilobytes in L2.

#include "backends/cuda/feed.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/sampling.hpp"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBins = 256;

/// Maps floats to integers of the same order, and back.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // The addition makes -0 equal 0.
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_ordered(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

/// The best score so far. Ties go to the lowest token.
struct Leader {
  float score = -INFINITY;
  TokenId token = 0;

  __device__ __forceinline__ void offer(float other_score, TokenId other) {
    if (other_score > score || (other_score == score && other < token)) *this = {other_score, other};
  }

  __device__ __forceinline__ void share_in_warp() {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      offer(__shfl_xor_sync(kAllLanes, score, distance), __shfl_xor_sync(kAllLanes, token, distance));
    }
  }
};

struct DrawMemory {
  float block_best[kMaxVocabulary / kBlock];
  unsigned bins[kBins][2];  // 64-bit sums in two words, since only 32-bit atomics are native here.
  float floats[kWarps];
  TokenId tokens[kWarps];
  uint64_t needed;
  uint32_t prefix;
};

/// The last thread block's work for one output.
class Draw {
 public:
  __device__ Draw(const float* logits, int drawable, const Output& output, DrawMemory& memory)
      : logits_(logits), drawable_(drawable), blocks_(ceil_div(drawable, kBlock)), output_(output), memory_(memory) {}

  __device__ Sample run(const BlockSummary* summaries) {
    const auto summary = [&](int block) {
      const float4 bits = __ldcg(reinterpret_cast<const float4*>(summaries + block));
      return reinterpret_cast<const BlockSummary&>(bits);
    };
    Leader leader;
    float best = -INFINITY;
    for (int block = threadIdx.x; block < blocks_; block += kThreads) {
      const BlockSummary own = summary(block);
      memory_.block_best[block] = own.best;
      best = fmaxf(best, own.best);
      leader.offer(own.score, own.token);
    }
    best = warp_max(from_each_warp(warp_max(best)));
    float total = 0;
    for (int block = threadIdx.x; block < blocks_; block += kThreads) {
      total += summary(block).sum * expf(memory_.block_best[block] - best);
    }
    total = warp_sum(from_each_warp(warp_sum(total)));
    if (!isfinite(total)) return {0, NAN};

    if (truncates(output_.sampling)) {
      leader = {};
      for_each_from(lowest_kept(best), [&](float logit, TokenId token) {
        leader.offer(draw_score(logit, output_.sampling.temperature, output_.noise, token), token);
      });
    }
    leader.share_in_warp();
    if (lane_id() == 0) memory_.tokens[warp_id_] = leader.token;
    leader.score = from_each_warp(leader.score);
    leader.token = memory_.tokens[lane_id()];
    leader.share_in_warp();
    return {leader.token, __ldcg(logits_ + leader.token) - best - logf(total)};
  }

 private:
  /// Lane i gets warp i's value.
  __device__ float from_each_warp(float value) {
    __syncthreads();
    if (lane_id() == 0) memory_.floats[warp_id_] = value;
    __syncthreads();
    return memory_.floats[lane_id()];
  }

  /// Calls use(logit, token) for the logits that are at least `floor`, each in one thread.
  template <class Use>
  __device__ void for_each_from(float floor, const Use& use) const {
    for (int base = 0; base < blocks_; base += kThreads) {
      // Likely tokens cluster, so neighbouring blocks go to different warps.
      const int own = base + lane_id() * kWarps + warp_id_;
      for (unsigned left = __ballot_sync(kAllLanes, own < blocks_ && memory_.block_best[own] >= floor); left != 0;
           left &= left - 1) {
        const int block = base + (__ffs(left) - 1) * kWarps + warp_id_;
        const float4 four = load_activations(logits_, block);
        const float logits[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const TokenId token = block * kBlock + 4 * lane_id() + i;
          if (token < drawable_ && logits[i] >= floor) use(logits[i], token);
        }
      }
    }
  }

  /// The highest value such that those at or above it weigh needed(total weight), found a byte of its bits at a time.
  /// visit(count) must call count(value, weight) for every value.
  template <class Visit, class Needed>
  __device__ float select(const Visit& visit, const Needed& needed) {
    uint32_t prefix = 0;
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
      if (warp_id_ == 0) choose_bin(prefix, shift == 24, needed);
      __syncthreads();
      prefix = memory_.prefix;
    }
    return from_ordered(prefix);
  }

  /// One warp walks down the bins, eight to a lane, to the one in which the needed weight is reached.
  template <class Needed>
  __device__ void choose_bin(uint32_t prefix, bool first_byte, const Needed& needed) {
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

  __device__ float lowest_kept(float best) {
    const DrawSettings& sampling = output_.sampling;
    float floor = -INFINITY;
    if (sampling.top_k > 0 && sampling.top_k < drawable_) {
      const auto k = [&](uint64_t /*total*/) { return static_cast<uint64_t>(sampling.top_k); };
      if (sampling.top_k <= blocks_) {
        floor = select(
            [&](const auto& count) {
              for (int block = threadIdx.x; block < blocks_; block += kThreads) count(memory_.block_best[block], 1);
            },
            k);
      }
      floor =
          select([&](const auto& count) { for_each_from(floor, [&](float logit, TokenId) { count(logit, 1); }); }, k);
    }
    if (sampling.top_p < 1) {
      constexpr float kWeightless = 28;  // relative_mass() is 0 this far below the best.
      floor = fmaxf(floor, best - kWeightless * sampling.temperature);
      floor = select(
          [&](const auto& count) {
            for_each_from(
                floor, [&](float logit, TokenId) { count(logit, relative_mass(logit, best, sampling.temperature)); });
          },
          [&](uint64_t total) { return top_p_mass(total, sampling.top_p); });
    }
    return fmaxf(floor, min_p_floor(sampling, best));
  }

  const float* logits_;
  int drawable_;
  int blocks_;
  const Output& output_;
  DrawMemory& memory_;
  int warp_id_ = warp_id();
};

__device__ BlockSummary summarize(float4 four, int block, int drawable, const Output& output) {
  const TokenId first = block * kBlock + 4 * lane_id();
  float logits[4] = {four.x, four.y, four.z, four.w};
  float best = -3e38F;  // Finite, so that a block of -infinity sums to 0.
  Leader leader;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i >= drawable) logits[i] = -INFINITY;
    best = fmaxf(best, logits[i]);
    if (truncates(output.sampling)) continue;
    leader.offer(draw_score(logits[i], output.sampling.temperature, output.noise, first + i), first + i);
  }
  best = warp_max(best);
  leader.share_in_warp();
  float sum = 0;
#pragma unroll
  for (const float logit : logits) sum += expf(logit - best);
  return {best, warp_sum(sum), leader.score, leader.token};
}

/// The grid is (blocks of logits / kWarps, outputs).
__global__ __launch_bounds__(kThreads, 1) void sampling_kernel(const __grid_constant__ SampleStage stage,
                                                               const __grid_constant__ StepView step,
                                                               const __grid_constant__ SampleTargets targets) {
  __shared__ DrawMemory memory;
  const int index = blockIdx.y;
  const Output output = step.outputs[index];
  const int blocks = stage.logits.stride / kBlock;
  float* logits = stage.logits.values + static_cast<size_t>(index) * stage.logits.stride;
  BlockSummary* summaries = stage.summaries + index * blocks;
  if (const int block = blockIdx.x * kWarps + warp_id(); block < blocks) {
    const float4 four = SourceRead<2>(stage.logits, index, block).finish();
    store_activations(logits, block, four);
    const BlockSummary summary = summarize(four, block, targets.drawable, output);
    if (lane_id() == 0) summaries[block] = summary;
  }
  if (!output.draws) return;

  __threadfence();
  __syncthreads();
  // The ticket wraps to zero with the last block, ready for the next step.
  const bool last = threadIdx.x == 0 && atomicInc(targets.tickets + index, gridDim.x - 1) == gridDim.x - 1;
  if (__syncthreads_or(last) == 0) return;
  __threadfence();
  const Sample sample = Draw(logits, targets.drawable, output, memory).run(summaries);
  if (threadIdx.x == 0) {
    step.drawn[step.rows[output.row].slot] = sample.token;
    targets.samples[index] = sample;
  }
}

}  // namespace

void launch_sampling(const SampleStage& stage, const StepView& step, SampleTargets targets, int outputs,
                     cudaStream_t stream) {
  if (outputs == 0) return;
  sampling_kernel<<<dim3(ceil_div(stage.logits.stride, kWarps * kBlock), outputs), kThreads, 0, stream>>>(stage, step,
                                                                                                          targets);
  check(cudaGetLastError(), "launching the sampler");
}

}  // namespace trelliq::cuda
