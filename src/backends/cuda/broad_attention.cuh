#pragma once

// Attention with broad heads. A task is one span of one row's keys, for up to 16 query heads that share them. No warp
// has registers for the sums of a whole head, so each round of 256 keys has two halves: every warp scores 16 of the
// keys, and then takes 64 channels of the values, for every other 16.
//
// Roofline: each key's and value's bytes, once for each task. Long prompts take broad_prompts.cu, unless an
// indexer chooses their keys.

#include "backends/cuda/attention_tasks.cuh"
#include "backends/cuda/broad_heads.cuh"

namespace trelliq::cuda {

constexpr int kValueWarps = kStepWarps / 2;
static_assert(kBroadRoundKeys == kStepWarps * kTile && kValueWarps * 64 == kMaxHeadDim);

union BroadScratch {
  struct {
    uint16_t queries[kBroadHeadsPerTask][kBroadestHead + 32];  // The padding keeps two heads in different banks.
    uint4 weights[kStepWarps][kWarpSize];                      // Each warp's, as MMA operands.
    float by_warp[kStepWarps][kBroadHeadsPerTask];             // Best scores, and in the end total weights.
    unsigned places[kStepWarps][kTile];
    AttentionTask task;  // Registers have no room for it.
  } rounds;
  float sums[kBroadHeadsPerTask][kMaxHeadDim];
};

/// Lane 4g + t keeps the softmax of heads g and g + 8, called its two sides.
template <class Head>
class BroadAttention {
 public:
  /// For the task in `scratch`.
  __device__ __forceinline__ BroadAttention(const BroadAttentionStage& stage, const StepView& step,
                                            BroadScratch& scratch)
      : stage_(stage), step_(step), scratch_(scratch) {}

  __device__ __forceinline__ void run() {
    prefetch(task_.begin);
    fetch_queries();
#pragma unroll
    for (int side = 0; side < 2; ++side) start_at_sink(attention(), task_, 8 * side + g_, best_[side], total_[side]);
    __syncthreads();
#pragma unroll 1
    for (int key = task_.begin; key < task_.end; key += kBroadRoundKeys) {
      g_ = fresh_lane_id() / 4;
      t_ = fresh_lane_id() % 4;
      weigh_keys(key + warp_ * kTile);
      __syncthreads();
      prefetch(key + kBroadRoundKeys);
      if (first_channel() < shape().head_dim) mix_values(min(kStepWarps, ceil_div(task_.end - key, kTile)));
    }
    normalize();
    float* to =
        warp_ < task_.heads ? attention().partials.values + (first_result() + warp_) * shape().head_dim : nullptr;
    add_halves();  // It overwrites the task.
    if (to != nullptr) store_head(to);
    __syncthreads();
  }

 private:
  __device__ __forceinline__ const AttentionStage& attention() const { return stage_.heads.attention; }
  __device__ __forceinline__ const AttentionShape& shape() const { return attention().partials.shape; }
  __device__ __forceinline__ int first_channel() const { return warp_ % kValueWarps * 64; }

  __device__ __forceinline__ size_t first_result() const {
    return (static_cast<size_t>(task_.entry) * attention().partials.max_splits + task_.split) * shape().heads +
           task_.first_head;
  }

  /// Heads beyond the task's repeat its last.
  __device__ __forceinline__ void fetch_queries() const {
    const int dim = stage_.heads.padded_dim();
    const size_t head = static_cast<size_t>(task_.row) * shape().heads + task_.first_head + min(warp_, task_.heads - 1);
    const auto* from = reinterpret_cast<const uint4*>(attention().queries + head * dim);
    for (int i = lane_id(); 8 * i < dim; i += kWarpSize)
      reinterpret_cast<uint4*>(scratch_.rounds.queries[warp_])[i] = __ldcg(from + i);
  }

  /// The rest of a page may hold anything, and 0 times NaN isn't 0, so keys that don't count are the nearest that does.
  __device__ __forceinline__ unsigned find(int key) const {
    key = min(max(key, task_.first), task_.end - 1);
    if (stage_.chosen != nullptr) {
      const float* chosen = stage_.chosen + static_cast<size_t>(task_.row) * stage_.chosen_stride;
      key = static_cast<int>(__ldcg(chosen + key - shape().first_visible(step_.rows[task_.row].index)));
    }
    return place_of(stage_.heads, step_, task_.row, key);
  }

  /// A round's keys and values, since a warp has registers for only a few of a key's loads at a time.
  __device__ __forceinline__ void prefetch(int first) const {
    const int key = first + warp_ % kValueWarps * kWarpSize + fresh_lane_id();
    const bool values = warp_ >= kValueWarps;
    if (key >= task_.end || (values && stage_.heads.keys_only)) return;
    const unsigned place = find(key);
    BroadSide<Head>(stage_.heads, task_.kv_head, values).page_at(place).prefetch(place % kPageTokens);
  }

  /// Joins every warp's `by_warp` for one side.
  template <class Join>
  __device__ __forceinline__ float over_warps(int side, const Join& join) const {
    float all = scratch_.rounds.by_warp[t_][8 * side + g_];
#pragma unroll
    for (int warp = 4; warp < kStepWarps; warp += 4) all = join(all, scratch_.rounds.by_warp[warp + t_][8 * side + g_]);
    all = join(all, __shfl_xor_sync(kAllLanes, all, 1));
    return join(all, __shfl_xor_sync(kAllLanes, all, 2));
  }

  __device__ __forceinline__ void weigh_keys(int first) {
    auto& rounds = scratch_.rounds;
    const unsigned places[2] = {find(first + g_), find(first + g_ + 8)};
    float scores[2][4] = {};
    if (first < task_.end) {
      score_cached_keys(BroadSide<Head>(stage_.heads, task_.kv_head, false), places,
                        {rounds.queries[g_], rounds.queries[g_ + 8]}, scores);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float best = best_[side];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first + 2 * t_ + j % 2 + j / 2 * 8;
        float& score = scores[j / 2][2 * side + j % 2];
        if (attention().cap.limit != 0) score = capped(score, attention().cap);
        score = key >= task_.first && key < task_.end ? score * (shape().scale * kLog2E) : -INFINITY;
        best = fmaxf(best, score);
      }
      best = warp_max<4>(best);
      if (t_ == 0) rounds.by_warp[warp_][8 * side + g_] = best;
    }
    __syncthreads();  // All are also done with the round before.

    uint32_t operands[2][2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float best = over_warps(side, [](float a, float b) { return fmaxf(a, b); });
      const float decay = fast_exp2(best_[side] - best);
      best_[side] = best;
      total_[side] *= decay;
      scale_heads(out_[side], decay, t_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 weights = {fast_exp2(scores[half][2 * side] - best), fast_exp2(scores[half][2 * side + 1] - best)};
        total_[side] += weights.x + weights.y;
        operands[side][half] = pack_halves(weights.x, weights.y);
      }
      if (t_ == 0) rounds.places[warp_][8 * side + g_] = places[side];
    }
    rounds.weights[warp_][lane_id()] = {operands[0][0], operands[0][1], operands[1][0], operands[1][1]};
  }

  /// For the keys of the first `scorers` warps.
  __device__ __forceinline__ void mix_values(int scorers) {
    const BroadSide<Head> values(stage_.heads, task_.kv_head, true);
    const auto load = [&](int scorer, uint4(&to)[4]) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        to[j] = values.load(scratch_.rounds.places[scorer][2 * t_ + j % 2 + j / 2 * 8], first_channel() + 8 * g_);
    };
    uint4 next[4];
    load(warp_ / kValueWarps, next);
#pragma unroll 1
    for (int scorer = warp_ / kValueWarps; scorer < scorers; scorer += 2) {
      uint4 halves[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) halves[j] = values.decode(next[j], 8 * g_);
      if (scorer + 2 < scorers) load(scorer + 2, next);
      const uint4 weights = scratch_.rounds.weights[scorer][lane_id()];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint4 operand = across_keys(halves, word);
        mma(out_[0][word], operand, weights.x, weights.y);
        mma(out_[1][word], operand, weights.z, weights.w);
      }
    }
  }

  __device__ __forceinline__ void normalize() {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float own = warp_sum<4>(total_[side]);
      if (t_ == 0) scratch_.rounds.by_warp[warp_][8 * side + g_] = own;
    }
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int head = 8 * side + g_;
      const float total = over_warps(side, [](float a, float b) { return a + b; });
      if (warp_ == 0 && t_ == 0 && head < task_.heads)
        __stcg(attention().partials.log_sums + first_result() + head, best_[side] + __log2f(total));
      scale_heads(out_[side], fast_inverse(total), t_);
    }
  }

  /// Two warps have sums for each channel.
  __device__ __forceinline__ void add_halves() const {
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      __syncthreads();
      if (warp_ / kValueWarps != turn) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int side = i / 4;
        const int odd = i % 2;
        const int word = i & 2;
        auto& sums =
            reinterpret_cast<float4&>(scratch_.sums[8 * side + 2 * t_ + odd][first_channel() + 8 * g_ + 2 * word]);
        const float4 own = {out_[side][word][odd], out_[side][word][2 + odd], out_[side][word + 1][odd],
                            out_[side][word + 1][2 + odd]};
        sums = turn == 0 ? own : sums + own;
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void store_head(float* to) const {
    const int head_dim = shape().head_dim;
#pragma unroll 2
    for (int first = 0; first < head_dim; first += kWarpSize) {
      const int channel = first + lane_id();
      const float sum = scratch_.sums[warp_][channel];
      const float value = Head::kRotated ? rotate_group(sum) : sum;
      if (channel < head_dim) __stcg(to + channel, value);
    }
  }

  const BroadAttentionStage& stage_;
  const StepView& step_;
  BroadScratch& scratch_;
  const AttentionTask& task_ = scratch_.rounds.task;
  const int warp_ = warp_id();
  int g_ = lane_id() / 4;
  int t_ = lane_id() % 4;
  float best_[2] = {kNoScore, kNoScore};  // In log2.
  float total_[2] = {};                   // This lane's part.
  float out_[2][4][4] = {};  // [side][w] has this warp's channels 8g + 2w and the next, for heads 2t and 2t + 1.
};

template <class Head>
__device__ __forceinline__ void run_tasks(const BroadAttentionStage& stage, const StepView& step,
                                          BroadScratch& scratch) {
  const AttentionStage& attention = stage.heads.attention;
#pragma unroll 1
  for (int index = blockIdx.x;; index += gridDim.x) {
    const AttentionTasks<kBroadHeadsPerTask> tasks(attention.partials, stage.only_lone_rows ? step.lone_rows : nullptr,
                                                   stage.only_lone_rows ? step.counts->lone_rows : step.counts->rows);
    if (index >= tasks.count(attention.partials.max_splits)) return;
    tasks.take(step, index, [&](AttentionTask task) {
      task.entry = task.row;  // Every row has one, whichever kernel takes it.
      // The last span also has the keys that the row sees after its own.
      if (const Row& row = step.rows[task.row]; task.end > row.index) task.end = attention.last_visible(row) + 1;
      if (threadIdx.x == 0) scratch.rounds.task = task;
      __syncthreads();
      BroadAttention<Head>(stage, step, scratch).run();
    });
  }
}

__device__ __forceinline__ void run_stage(const BroadAttentionStage& stage, const StepView& step, Scratch& scratch) {
  with_cache_kind<kAnyDim>(stage.heads.attention.format.kind,
                           [&]<class Head>(Head) { run_tasks<Head>(stage, step, scratch.as<BroadScratch>()); });
}

}  // namespace trelliq::cuda
