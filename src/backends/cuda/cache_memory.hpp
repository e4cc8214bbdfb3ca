#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/backend.hpp"
#include "backends/cuda/host_tier.hpp"
#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

/// One layer's part of a page.
std::int64_t layer_page_bytes(const CacheLayer& layer, CacheFormat format);
std::int64_t page_bytes(const Program& program, CacheFormat format);

/// A cache's two tiers. The device's is [layer][page], which keeps the pages that one kernel reads within few TLB
/// entries; the host's is [page][layer].
class CacheMemory {
 public:
  CacheMemory(const Program& program, const PageOptions& options);

  [[nodiscard]] const PageOptions& options() const { return options_; }
  [[nodiscard]] std::byte* device() const { return device_.get(); }
  void copy(const PageCopy& copy, cudaStream_t stream);
  /// Given the pages that a step uses, readies the host's memory for those that may soon spill.
  void expect_spills(std::span<const int> pages);

 private:
  /// Layers of one size, whose parts of a page are one strided copy.
  struct Run {
    std::int64_t offset;  // In a page on the host.
    std::int64_t layer_bytes;
    int layers;
  };

  PageOptions options_;
  std::int64_t page_bytes_;
  std::vector<Run> runs_;
  DeviceMemory device_;
  HostTier host_;
};

}  // namespace trelliq::cuda
