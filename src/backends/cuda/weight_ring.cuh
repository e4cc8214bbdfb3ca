#pragma once

#include "backends/cuda/step_schedule.hpp"
#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

/// Where a warp is in its weights. It rests in shared memory between products, leaving the registers to other stages.
struct RingCursor {
  Span span;
  Span upcoming;  ///< Loaded ahead of its use, so that nothing waits for it.
  const Span* spans;
  int slot;
  int parity;
};

struct RingMemory {
  RingCursor cursor;
  uint64_t barriers[kMaxRingSlots];
};

/// One warp's stream of weights through shared memory. It refills each slot as soon as the warp is done with it, from
/// a list that runs through the whole step. So while the warp waits at a grid barrier, the next product's weights are
/// already on their way, and warps never wait for each other's slots.
class WeightRing {
 public:
  /// `rings` and `slots` are the whole thread block's.
  __device__ __forceinline__ WeightRing(const StepSchedule& schedule, RingMemory* rings, std::byte* slots)
      : schedule_(schedule), memory_(rings[warp_]), slots_(slots + warp_ * schedule.ring_slots * kSlotBytes) {}

  /// Fills the ring for the first time, and leaves it paused.
  __device__ __forceinline__ void start() {
    if (lane_id() < schedule_.ring_slots) barrier(lane_id()).init(schedule_.bulk_copies ? 1 : kWarpSize);
    __syncwarp();
    cursor_ = {.spans = schedule_.spans + (blockIdx.x * kStepWarps + warp_) * schedule_.spans_per_warp};
    load_upcoming();
    for (int slot = 0; slot < schedule_.ring_slots; ++slot) fill(slot);
    pause();
  }

  __device__ __forceinline__ void resume() { cursor_ = memory_.cursor; }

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

  __device__ __forceinline__ void load_upcoming() {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(cursor_.spans++));
    cursor_.upcoming = reinterpret_cast<const Span&>(bits);
  }

  __device__ __forceinline__ void fill(int slot) {
    Span& span = cursor_.span;
    if (span.bytes == 0) {
      if (cursor_.upcoming.bytes == 0) return;
      span = cursor_.upcoming;
      load_upcoming();
    }
    const uint32_t to = shared_address(slots_ + slot * kSlotBytes);
    const int bytes = min(span.bytes, span.chunk);
    if (!schedule_.bulk_copies) {
      barrier(slot).copy_by_warp(to, span.from, bytes, lane_id());
    } else if (lane_id() == 0) {
      barrier(slot).copy_bulk(to, span.from, bytes);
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
