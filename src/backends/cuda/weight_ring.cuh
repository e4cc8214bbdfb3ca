#pragma once

#include "backends/cuda/step_schedule.hpp"
#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

/// Where a warp is in its weights. It rests in shared memory between products, leaving the registers to other stages.
struct RingCursor {
  Span span;
  int next_span;
  int slot;
  int parity;
};

struct RingMemory {
  RingCursor cursor;
  uint64_t barriers[kMaxRingSlots];
};

/// One warp's stream of weights through shared memory. It refills each slot as soon as the warp is done with it, from
/// a list that runs through the whole step. So while the warp waits at a grid barrier, the next product's weights are
/// already on their way, and warps never wait for each other's slots. Experts aren't known in advance, so the
/// list holds back before them, the ring runs empty, and it is given their weights a span at a time.
class WeightRing {
 public:
  /// `rings` and `slots` are the whole thread block's.
  __device__ __forceinline__ WeightRing(const StepSchedule& schedule, RingMemory* rings, std::byte* slots)
      : schedule_(schedule), memory_(rings[warp_]), slots_(slots + warp_ * schedule.ring_slots * kSlotBytes) {}

  /// Fills the ring for the first time, and leaves it paused.
  __device__ __forceinline__ void start() {
    if (lane_id() < schedule_.ring_slots) barrier(lane_id()).init(schedule_.bulk_copies ? 1 : kWarpSize);
    __syncwarp();
    cursor_ = {.next_span = static_cast<int>(blockIdx.x * kStepWarps + warp_) * schedule_.spans_per_warp};
    refill({});
    pause();
  }

  /// For a ring that has run empty.
  __device__ __forceinline__ void refill(Span span) {
    cursor_.span = uniform_span(span);
    for (int i = cursor_.slot; i < cursor_.slot + schedule_.ring_slots; ++i) {
      fill(i < schedule_.ring_slots ? i : i - schedule_.ring_slots);
    }
  }

  /// Goes on with the list, once the experts that it held back for are done.
  __device__ __forceinline__ void pass_hold() {
    resume();
    ++cursor_.next_span;
    refill({});
    pause();
  }

  __device__ __forceinline__ void resume() {
    __syncwarp();
    const RingCursor& paused = memory_.cursor;
    cursor_ = {uniform_span(paused.span), uniform(paused.next_span), uniform(paused.slot), uniform(paused.parity)};
  }

  __device__ __forceinline__ void pause() const {
    __syncwarp();
    if (lane_id() == 0) memory_.cursor = cursor_;
  }

  /// Waits for the next chunk.
  __device__ __forceinline__ const std::byte* acquire() const {
    barrier(cursor_.slot).wait(cursor_.parity);
    return slots_ + cursor_.slot * kSlotBytes;
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    fill(cursor_.slot);
    if (++cursor_.slot == schedule_.ring_slots) {
      cursor_.slot = 0;
      cursor_.parity ^= 1;
    }
  }

 private:
  __device__ __forceinline__ CopyBarrier barrier(int slot) const { return {shared_address(memory_.barriers + slot)}; }

  static __device__ __forceinline__ Span uniform_span(Span span) {
    return {from_lane(span.from, 0), uniform(span.bytes), uniform(span.chunk)};
  }

  __device__ __forceinline__ void fill(int slot) {
    Span& span = cursor_.span;
    if (span.bytes == 0) {
      const uint4 bits = __ldg(reinterpret_cast<const uint4*>(schedule_.spans + cursor_.next_span));
      span = uniform_span(reinterpret_cast<const Span&>(bits));
      if (span.bytes == 0) return;
      ++cursor_.next_span;
    }
    std::byte* to = slots_ + slot * kSlotBytes;
    const int bytes = min(span.bytes, span.chunk);
    if (schedule_.bulk_copies) {
      barrier(slot).copy_bulk(shared_address(to), span.from, bytes);
    } else {
#pragma unroll
      for (int done = 0; done < kSlotBytes; done += 16 * kWarpSize) {
        const int at = done + 16 * lane_id();
        if (at < bytes) copy_async(to + at, span.from + at);
      }
      barrier(slot).arrive_after_copies();
    }
    span.from += bytes;
    span.bytes -= bytes;
  }

  const int warp_ = warp_id();
  const StepSchedule& schedule_;
  RingMemory& memory_;
  std::byte* slots_;
  RingCursor cursor_;
};

}  // namespace trelliq::cuda
