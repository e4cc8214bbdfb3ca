#pragma once

#include <cstdint>
#include <span>

#include "backends/cuda/runtime.hpp"
#include "backends/draw.hpp"

namespace trelliq::cuda {

/// Takes draws, with the lists and masks that they point to, to the device. The copy has a stream of its own, so that
/// it overlaps the step's rows.
class DrawTables {
 public:
  /// Enough for the largest single draw, and for any usual step's.
  static std::int64_t bytes(int vocab_size);

  DrawTables(int vocab_size, int drawable);

  /// Sends as many of the first draws as fit, and makes `stream` wait for them. Those sent before must be done with.
  std::span<const Draw> send(std::span<const Draw> draws, cudaStream_t stream);

 private:
  [[nodiscard]] std::int64_t table_bytes(const Draw& draw) const;

  std::int64_t capacity_;
  int mask_words_;
  PinnedMemory staged_;
  DeviceMemory memory_;
  Stream stream_ = make_stream();
  Event sent_ = make_event();
};

}  // namespace trelliq::cuda
