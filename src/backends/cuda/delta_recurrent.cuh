#pragma once

// A gated delta net for a short run of rows, a token at a time. A thread block of kStepWarps warps takes one value head
// of one run, from the projections to the gated norm, with the state in its registers. It first applies the logged
// tokens again, with the arithmetic that they had, so the state is stored once wherever the folding falls.
//
// Roofline: 64 KiB read and written for each head and run.

#include "backends/cuda/delta_heads.cuh"
#include "backends/cuda/step_schedule.hpp"
#include "backends/cuda/wait_once.cuh"

namespace trelliq::cuda {

template <int kRows>
struct RecurrentScratch {
  float4 projected[kConvInputs][kEarlierTaps + kRows][kWarpSize];
  float4 convolved[kConvInputs][kRows][kWarpSize];
  float4 z[kRows][kWarpSize];
  float4 mixed[kRows][kWarpSize];
  LoggedToken log[kRewindTokens];
  float gates[2][kRows];  ///< a and b, and then the decay and the rate.
};

/// A thread's share of a state: two value channels, by every eighth four of the key channels. It is used once a
/// step, and shouldn't push code and scales out of L2.
class StateShare {
 public:
  const int channel = 2 * (threadIdx.x / kLanes);

  __device__ __forceinline__ StateShare(const HeadState& state, bool fresh) {
    for_each([&](int side, int at, float4& own) { own = fresh ? float4{} : __ldcs(row(state, side) + at); });
  }

  __device__ __forceinline__ void store(HeadState& state) {
    for_each([&](int side, int at, float4& own) { __stcs(const_cast<float4*>(row(state, side)) + at, own); });
  }

  __device__ __forceinline__ void decay(float factor) {
    for_each([&](int, int, float4& own) {
      own = {__fmul_rn(own.x, factor), __fmul_rn(own.y, factor), __fmul_rn(own.z, factor), __fmul_rn(own.w, factor)};
    });
  }

  __device__ __forceinline__ void absorb(const float4* key, float2 delta) {
    for_each([&](int side, int at, float4& own) {
      const float4 k = key[at];
      const float d = side == 0 ? delta.x : delta.y;
      own = {fmaf(k.x, d, own.x), fmaf(k.y, d, own.y), fmaf(k.z, d, own.z), fmaf(k.w, d, own.w)};
    });
  }

  /// Both channels of vector @ S.
  __device__ __forceinline__ float2 project(const float4* vector) {
    float sums[2] = {};
    for_each([&](int side, int at, float4& own) { sums[side] += dot(own, vector[at]); });
    return {warp_sum<kLanes>(sums[0]), warp_sum<kLanes>(sums[1])};
  }

  /// Whether it is the one that stores what all the lanes with its channels have.
  static __device__ __forceinline__ bool leads() { return threadIdx.x % kLanes == 0; }

 private:
  static constexpr int kLanes = 8;
  static_assert(kStepThreads / kLanes * 2 == kMaxDeltaDim);

  __device__ __forceinline__ const float4* row(const HeadState& state, int side) const {
    return reinterpret_cast<const float4*>(state.matrix[channel + side]);
  }

  template <class Use>
  __device__ __forceinline__ void for_each(const Use& use) {
#pragma unroll
    for (int i = 0; i < 8; ++i) use(i % 2, i / 2 * kLanes + threadIdx.x % kLanes, values_[i]);
  }

  float4 values_[8];
};

template <int kRows>
class RecurrentTask {
 public:
  __device__ __forceinline__ RecurrentTask(const DeltaHead& head, const StateRun& run, const Row& first,
                                           RecurrentScratch<kRows>& scratch)
      : head_(head), run_(run), first_(first), scratch_(scratch), state_(head.state(first.slot)) {}

  /// Calls `idle` once it has all that it needs from memory.
  template <class Wait, class Idle>
  __device__ __forceinline__ void run(WaitOnce<Wait>& wait, const Idle& idle) {
    StateShare share(state_, run_.folded == 0);
    fetch_kept();
    // Each warp convolves one input, or works out the gates, for every fourth row.
    const int input = warp_ % 4;
    const Convolution convolution(head_, min(input, int{kDeltaV}));
    const Decay decay(head_);
    wait();
    read_projections();
    wait_for_copies();
    __syncthreads();
    idle();
#pragma unroll 1
    for (int row = warp_ / 4; row < run_.rows; row += kStepWarps / 4) {
      if (input < kConvInputs) {
        convolve(convolution, input, row);
      } else if (lane_id() == 0) {
        scratch_.gates[0][row] = expf(decay.logarithm(scratch_.gates[0][row]));
        scratch_.gates[1][row] = sigmoid(scratch_.gates[1][row]);
      }
    }
    __syncthreads();

    const float4 norm_weight = head_.norm_weight();
    // Copies, or they would be read again after each store.
    const int first = first_.index;
    const int end = first + run_.rows;
    const int fold_to = first_.fold_to;
#pragma unroll 1
    for (int index = run_.folded; index < end; ++index) {
      if (index < first) {
        replay(scratch_.log[index % kRewindTokens], share);
      } else {
        advance(index - first, index >= fold_to ? state_.log + index % kRewindTokens : nullptr, share);
      }
      if (index + 1 == fold_to) share.store(state_);
    }
    __syncthreads();
    if (warp_ < run_.rows) {
      head_.finish(scratch_.mixed[warp_][lane_id()], scratch_.z[warp_][lane_id()], norm_weight, run_.first_row + warp_);
    }
  }

 private:
  __device__ __forceinline__ void fetch_kept() const {
    if (warp_ < kConvInputs * kEarlierTaps) {
      const int index = first_.index - kEarlierTaps + warp_ % kEarlierTaps;
      copy_async(&scratch_.projected[warp_ / kEarlierTaps][warp_ % kEarlierTaps][lane_id()],
                 head_.kept_input(warp_ / kEarlierTaps, first_.slot, index), index >= 0);
    }
    if (const int index = run_.folded + kStepWarps - 1 - warp_; index < first_.index) {
      auto* to = reinterpret_cast<uint4*>(scratch_.log + index % kRewindTokens);
      const auto* from = reinterpret_cast<const uint4*>(state_.log + index % kRewindTokens);
      for (int i = lane_id(); i < sizeof(LoggedToken) / 16; i += kWarpSize) copy_async(to + i, from + i);
    }
  }

  __device__ __forceinline__ void read_projections() const {
#pragma unroll 1
    for (int item = warp_; item < run_.rows * kDeltaInputs; item += kStepWarps) {
      const int row = item / kDeltaInputs;
      const int input = item % kDeltaInputs;
      if (input >= kDeltaA) {
        const float value =
            gather_one<4>(head_.stage.inputs[input].source, run_.first_row + row, head_.first_channel(input));
        if (lane_id() == 0) scratch_.gates[input - kDeltaA][row] = value;
      } else {
        float4* to = input == kDeltaZ ? scratch_.z[row] : scratch_.projected[input][kEarlierTaps + row];
        to[lane_id()] = head_.read<4>(input, run_.first_row + row);
      }
    }
  }

  __device__ __forceinline__ void convolve(const Convolution& convolution, int input, int row) const {
    const auto window = [&](int tap) { return scratch_.projected[input][row + tap][lane_id()]; };
    scratch_.convolved[input][row][lane_id()] = convolution(window);
    if (head_.keeps(input)) __stcg(head_.kept_input(input, first_.slot, first_.index + row), window(kEarlierTaps));
  }

  static __device__ __forceinline__ void replay(const LoggedToken& token, StateShare& share) {
    share.decay(token.decay);
    share.absorb(reinterpret_cast<const float4*>(token.key),
                 reinterpret_cast<const float2&>(token.delta[share.channel]));
  }

  /// `logged` is null for a token that is folded at once.
  __device__ __forceinline__ void advance(int row, LoggedToken* logged, StateShare& share) const {
    const float4* key = scratch_.convolved[kDeltaK][row];
    const float2 value = reinterpret_cast<const float2*>(scratch_.convolved[kDeltaV][row])[share.channel / 2];
    const float decay = scratch_.gates[0][row];
    const float rate = scratch_.gates[1][row];
    share.decay(decay);
    const float2 known = share.project(key);
    const float2 delta = {rate * (value.x - known.x), rate * (value.y - known.y)};
    share.absorb(key, delta);
    const float2 mixed = share.project(scratch_.convolved[kDeltaQ][row]);
    if (share.leads()) reinterpret_cast<float2*>(scratch_.mixed[row])[share.channel / 2] = mixed;

    if (logged == nullptr) return;
    if (share.leads()) __stcg(reinterpret_cast<float2*>(logged->delta + share.channel), delta);
    if (warp_ == 0) store_activations(logged->key, 0, key[lane_id()]);
    if (threadIdx.x == 0) __stcg(&logged->decay, decay);
  }

  const DeltaHead& head_;
  const StateRun& run_;
  const Row& first_;
  RecurrentScratch<kRows>& scratch_;
  HeadState& state_;
  const int warp_ = warp_id();
};

/// There is a task for each head of each of the step's short runs.
__device__ __forceinline__ int count_recurrent_tasks(const DeltaStage& stage, const StepView& step) {
  return step.counts->short_runs * stage.shape.value_heads;
}

/// Fetches the state of this thread block's next task to L2: in this stage, or else its first in the next.
__device__ __forceinline__ void prefetch_state(const DeltaStage& stage, const StepView& step, int done) {
  const bool more = done + gridDim.x < count_recurrent_tasks(stage, step);
  if (!more && stage.next_state.first == nullptr) return;
  const int task = more ? done + gridDim.x : blockIdx.x;
  const int which = quick_div(task, stage.shape.value_heads);
  const std::byte* state =
      (more ? stage.state : stage.next_state).of(step.rows[step.short_runs[which].first_row].slot) +
      (task - which * stage.shape.value_heads) * sizeof(HeadState);
#pragma unroll
  for (unsigned done_bytes = 0; done_bytes < sizeof(HeadState); done_bytes += 128 * kStepThreads) {
    if (const unsigned at = done_bytes + 128 * threadIdx.x; at < sizeof(HeadState)) prefetch_to_l2(state + at);
  }
}

/// For a run of at most kRows rows. It reads the state before it waits.
template <int kRows, class Wait>
__device__ __forceinline__ void run_recurrent_task(const DeltaStage& stage, const StepView& step, int task,
                                                   RecurrentScratch<kRows>& scratch, WaitOnce<Wait>& wait) {
  if (task != blockIdx.x) __syncthreads();
  const int which = quick_div(task, stage.shape.value_heads);
  const StateRun& run = step.short_runs[which];
  const DeltaHead head = {stage, task - which * stage.shape.value_heads};
  RecurrentTask<kRows>(head, run, step.rows[run.first_row], scratch).run(wait, [&] {
    prefetch_state(stage, step, task);
  });
}

}  // namespace trelliq::cuda
