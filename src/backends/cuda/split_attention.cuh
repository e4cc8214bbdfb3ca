#pragma once

// Attention for a few rows. A task is one span of one row's keys, for up to 8 query heads that share them, and takes a
// thread block of kStepWarps warps. It prepares its own queries, and the step's new keys and values within its span.
// Each warp takes 16 keys at a time, straight from global memory into MMA operands: scores = Q @ K^T, then
// out^T = V^T @ weights^T, whose B operand is the first product's result as it stands.
//
// Roofline: each key's and value's bytes in the cache, read once.

#include "backends/cuda/heads.cuh"
#include "backends/cuda/step_schedule.hpp"

namespace trelliq::cuda {

constexpr int kKeysPerWarp = 16;
constexpr int kSumChannels = 64;

union AttentionScratch {
  struct {
    float heads[kStepWarps][kMaxHeadDim];
    uint16_t queries[kHeadsPerTask][kMaxHeadDim + 32];  // The padding keeps two heads' reads in different banks.
    float2 softmax[kStepWarps][kHeadsPerTask];          // Each warp's best score and total weight.
  } early;
  float sums[kStepWarps][kHeadsPerTask][kSumChannels];
};

struct AttentionTask {
  int entry;  ///< Its row in Partials.
  int row;
  int kv_head;
  int first_head;
  int heads;
  int split;
  int begin;  ///< A multiple of 16.
  int first;  ///< The first key that counts.
  int end;
};

/// Calls use(task) for this thread block's tasks. `rows` lists the rows to take, or is null for the first `count`.
template <class Use>
__device__ __forceinline__ void for_each_task(const Partials& partials, const StepView& step, const int* rows,
                                              int count, const Use& use) {
  const AttentionShape& shape = partials.shape;
  const int group = shape.group();
  const int chunks = ceil_div(group, kHeadsPerTask);
  const int per_row = shape.kv_heads * chunks;
  for (int index = blockIdx.x; index < count * per_row * partials.max_splits; index += gridDim.x) {
    AttentionTask task;
    task.split = index / (count * per_row);
    const int within = index - task.split * count * per_row;
    task.entry = within / per_row;
    task.row = rows != nullptr ? rows[task.entry] : task.entry;
    const int last = step.rows[task.row].index;
    const KeySplit split(shape, last, partials.max_splits);
    if (task.split >= split.count) continue;
    const int head_chunk = within - task.entry * per_row;
    task.kv_head = head_chunk / chunks;
    const int skipped = (head_chunk - task.kv_head * chunks) * kHeadsPerTask;
    task.first_head = task.kv_head * group + skipped;
    task.heads = min(kHeadsPerTask, group - skipped);
    task.begin = split.base + task.split * split.span;
    task.first = max(task.begin, split.first);
    task.end = min(task.begin + split.span, last + 1);
    use(task);
  }
}

template <class Head>
class SplitAttention {
  static constexpr int kDim = Head::kDim;
  using Side = CachedSide<Head>;

 public:
  __device__ __forceinline__ SplitAttention(const AttentionStage& stage, const StepView& step,
                                            const AttentionTask& task, AttentionScratch& scratch)
      : stage_(stage), step_(step), task_(task), scratch_(scratch) {}

  __device__ __forceinline__ void run() {
    const Row& row = step_.rows[task_.row];
    int key = task_.begin + warp_id() * kKeysPerWarp;
    const auto page_at = [&](int index) { return index < task_.end ? page_of(stage_, step_, row, index) : 0; };
    constexpr int kStride = kStepWarps * kKeysPerWarp;
    int page = page_at(key);
    prefetch(key, page);  // The first keys and values travel to L2 while the queries are prepared.
    prepare_heads();
    __syncthreads();
    float out[kDim / 16][4] = {};
    for (; key < task_.end; key += kStride) {
      const int next_page = page_at(key + kStride);
      // Small tokens alone would keep too few bytes in flight.
      if constexpr (Head::kKind != CacheKind::kHalves) prefetch(key + kStride, next_page);
      attend(key, page, out);
      page = next_page;
    }
    combine_warps(out);
  }

 private:
  // Channels in flight at once. More would not fit in the registers.
  static constexpr int kChunk = kDim == 128 && !Head::kRotated ? 128 : 64;

  __device__ __forceinline__ void prefetch(int first_key, int page) const {
    const int key = first_key + lane_id() / 2;
    if (key < task_.end) Side(stage_, page, task_.kv_head, lane_id() % 2 == 1).prefetch(key % kPageTokens);
  }

  __device__ __forceinline__ void prepare_heads() const {
    // Earlier rows of the sequence are new too. Tasks that share a new token all write the same bits for it.
    const Row& row = step_.rows[task_.row];
    int new_rows = 1;
    while (new_rows <= task_.row && step_.rows[task_.row - new_rows].pages == row.pages) ++new_rows;
    const int warp = warp_id();
    const bool query = warp < task_.heads;
    const int back = query ? 0 : (warp - task_.heads) / 2;
    if (!query && (back >= new_rows || row.index - back < task_.begin || row.index - back >= task_.end)) return;
    const HeadKind kind = query ? HeadKind::kQuery : (warp - task_.heads) % 2 == 0 ? HeadKind::kKey : HeadKind::kValue;
    prepare_head<Head, 4>(stage_, step_, kind, task_.row - back, query ? task_.first_head + warp : task_.kv_head,
                          scratch_.early.heads[warp], scratch_.early.queries[query ? warp : 0]);
  }
  static_assert(kHeadsPerTask + 2 * kStepRows <= kStepWarps);

  /// Eight channels of a key or value. The rest of a page may hold anything, and 0 times NaN isn't 0.
  __device__ __forceinline__ uint4 load(const Side& side, int first_key, int token, int channel) const {
    const int first_token = static_cast<unsigned>(first_key) % kPageTokens;
    return counts(first_key + token) ? side.load(first_token + token, channel) : uint4{};
  }

  __device__ __forceinline__ bool counts(int key) const { return key >= task_.first && key < task_.end; }

  __device__ __forceinline__ void load_values(const Side& side, int key, int channel,
                                              uint4 (&v)[kChunk / 64][4]) const {
#pragma unroll
    for (int i = 0; i < kChunk / 64; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        v[i][j] = load(side, key, 2 * t_ + j % 2 + j / 2 * 8, channel + 64 * i + 8 * g_);
      }
    }
  }

  __device__ __forceinline__ void attend(int key, int page, float (&out)[kDim / 16][4]) {
    const Side keys(stage_, page, task_.kv_head, false);
    const Side value_side(stage_, page, task_.kv_head, true);
    // scores[half][i] is head g's for key 8 * half + 2t + i.
    float scores[2][4] = {};
    uint4 values[kChunk / 64][4];
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChunk) {
      uint4 k[kChunk / 32][2];
#pragma unroll
      for (int i = 0; i < kChunk / 32; ++i) {
        k[i][0] = load(keys, key, g_, channel + 32 * i + 8 * t_);
        k[i][1] = load(keys, key, g_ + 8, channel + 32 * i + 8 * t_);
      }
      if constexpr (kDim == kChunk) load_values(value_side, key, 0, values);
#pragma unroll
      for (int i = 0; i < kChunk / 32; ++i) {
        const uint4 q =
            reinterpret_cast<const uint4&>(scratch_.early.queries[min(g_, task_.heads - 1)][channel + 32 * i + 8 * t_]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 halves = keys.decode(k[i][half], 8 * t_);
          mma(scores[half], {q.x, 0, q.y, 0}, halves.x, halves.y);
          mma(scores[half], {q.z, 0, q.w, 0}, halves.z, halves.w);
        }
      }
    }

    const float scale = stage_.partials.shape.scale * kLog2E;
    float weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      weights[j] = counts(key + 2 * t_ + j % 2 + j / 2 * 8) ? scores[j / 2][j % 2] * scale : -INFINITY;
    }
    const float best = fmaxf(best_, warp_max<4>(fmaxf(fmaxf(weights[0], weights[1]), fmaxf(weights[2], weights[3]))));
    const float decay = fast_exp2(best_ - best);
    best_ = best;
#pragma unroll
    for (float& weight : weights) weight = fast_exp2(weight - best);
    total_ = total_ * decay + (weights[0] + weights[1] + weights[2] + weights[3]);
    scale_heads(out, decay);

    // out[4 * block + w] has channels 64 * block + 8g + 2w and the next, for heads 2t and 2t + 1.
    const uint32_t early_keys = pack_halves(weights[0], weights[1]);
    const uint32_t late_keys = pack_halves(weights[2], weights[3]);
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kChunk) {
      if constexpr (kDim != kChunk) load_values(value_side, key, channel, values);
#pragma unroll
      for (int i = 0; i < kChunk / 16; ++i) {
        if (i % 4 == 0) {
#pragma unroll
          for (uint4& eight : values[i / 4]) eight = value_side.decode(eight, 8 * g_);
        }
        const auto across_keys = [&](int j, uint32_t selector) {
          const auto word = [&](int from) { return reinterpret_cast<const uint32_t*>(&values[i / 4][from])[i % 4]; };
          return __byte_perm(word(j), word(j + 1), selector);
        };
        const uint4 a = {across_keys(0, 0x5410), across_keys(0, 0x7632), across_keys(2, 0x5410),
                         across_keys(2, 0x7632)};
        mma(out[channel / 16 + i], a, early_keys, late_keys);
      }
    }
  }

  /// `factor` is head g's.
  __device__ __forceinline__ void scale_heads(float (&out)[kDim / 16][4], float factor) const {
    const float factors[2] = {__shfl_sync(kAllLanes, factor, 8 * t_), __shfl_sync(kAllLanes, factor, 8 * t_ + 4)};
#pragma unroll
    for (auto& four : out) {
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] *= factors[i % 2];
    }
  }

  __device__ __forceinline__ void combine_warps(float (&out)[kDim / 16][4]) const {
    const Partials& partials = stage_.partials;
    const int warp = warp_id();
    const int warps = min(kStepWarps, ceil_div(task_.end - task_.begin, kKeysPerWarp));
    const size_t first_head =
        (static_cast<size_t>(task_.entry) * partials.max_splits + task_.split) * partials.shape.heads +
        task_.first_head;
    const float own_total = warp_sum<4>(total_);
    if (t_ == 0) scratch_.early.softmax[warp][g_] = {best_, own_total};
    __syncthreads();

    float2 others[kStepWarps / 4];
    float best = kNoScore;
#pragma unroll
    for (int i = 0; i < kStepWarps / 4; ++i) {
      others[i] = scratch_.early.softmax[4 * i + t_][g_];
      best = fmaxf(best, others[i].x);
    }
    best = warp_max<4>(best);
    float total = 0;
#pragma unroll
    for (const float2& other : others) total += other.y * fast_exp2(other.x - best);
    total = warp_sum<4>(total);
    if (warp == 0 && t_ == 0 && g_ < task_.heads) __stcg(partials.log_sums + first_head + g_, best + __log2f(total));
    scale_heads(out, __fdividef(fast_exp2(best_ - best), total));

#pragma unroll
    for (int block = 0; block < kDim / kSumChannels; ++block) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int head = 2 * t_ + i % 2;
        const float* first = out[4 * block + i / 2 * 2];
        const float* second = out[4 * block + i / 2 * 2 + 1];
        if (warp >= warps || head >= task_.heads) continue;
        reinterpret_cast<float4&>(scratch_.sums[warp][head][8 * g_ + i / 2 * 4]) = {first[i % 2], first[2 + i % 2],
                                                                                    second[i % 2], second[2 + i % 2]};
      }
      __syncthreads();
      const int head = threadIdx.x / kSumChannels;
      const int channel = block * kSumChannels + threadIdx.x % kSumChannels;
      if (head >= task_.heads) continue;
      float sum = 0;
#pragma unroll
      for (int other = 0; other < kStepWarps; ++other) {
        if (other < warps) sum += scratch_.sums[other][head][threadIdx.x % kSumChannels];
      }
      if constexpr (Head::kRotated) sum = rotate_group(sum);
      if (channel >= partials.shape.head_dim) continue;
      __stcg(partials.values + (first_head + head) * partials.shape.head_dim + channel, sum);
    }
    __syncthreads();
  }

  const AttentionStage& stage_;
  const StepView& step_;
  const AttentionTask& task_;
  AttentionScratch& scratch_;
  const int g_ = lane_id() / 4;
  const int t_ = lane_id() % 4;
  float best_ = kNoScore;  // Head g's, in log2.
  float total_ = 0;        // This lane's part of head g's.
};

}  // namespace trelliq::cuda
