#pragma once

#include <cstdint>
#include <thread>
#include <vector>

#include "core/host_memory.hpp"

namespace trelliq::cuda {

/// Host memory for items that the device copies to and fro. They are pinned as they are first used, lowest first: doing
/// it all at once would add seconds to every start.
class HostTier {
 public:
  HostTier(int items, std::int64_t item_bytes);
  HostTier(const HostTier&) = delete;
  HostTier& operator=(const HostTier&) = delete;
  ~HostTier();

  std::byte* item(int index);
  /// Faulting in fresh memory is slower than copying to it, so another thread does that for about this many more items.
  void commit_ahead(int items);
  [[nodiscard]] bool is_committing() const { return committed_ > 0; }

 private:
  int items_;
  std::int64_t stride_;
  HostBuffer memory_;
  std::vector<std::byte*> pinned_;
  int prepared_ = 0;
  int committed_ = 0;  // Once the committer is done.
  std::jthread committer_;
};

}  // namespace trelliq::cuda
