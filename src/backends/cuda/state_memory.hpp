#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/backend.hpp"
#include "backends/cuda/host_tier.hpp"
#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

/// Where each of a program's states and histories lies in a slot.
struct SlotLayout {
  explicit SlotLayout(const Program& program);

  std::vector<std::int64_t> states;
  std::vector<std::int64_t> histories;
  std::int64_t bytes = 0;
};

/// The slots on the device, and their snapshots on the host. A save goes through one more slot, so that a step waits
/// only for a copy within the device, and the slow half overlaps it.
class StateMemory {
 public:
  StateMemory(const Program& program, const PageOptions& options);
  StateMemory(const StateMemory&) = delete;
  StateMemory& operator=(const StateMemory&) = delete;
  ~StateMemory();

  [[nodiscard]] std::byte* slots() const { return device_.get(); }
  void copy(const StateCopy& copy, cudaStream_t stream);
  /// Starts the slow half of the latest save. Best after a step's launches, since pinning takes the host a while.
  void send_saved();

 private:
  [[nodiscard]] std::byte* slot(int index) const { return device_.get() + index * bytes_; }

  std::int64_t bytes_;
  int staging_slot_;
  DeviceMemory device_;
  HostTier host_;
  Stream stream_ = make_stream();
  Event staged_ = make_event();
  Event sent_ = make_event();
  std::optional<int> staged_snapshot_;
  bool unsent_ = false;
};

}  // namespace trelliq::cuda
