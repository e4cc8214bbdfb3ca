#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backends/backend.hpp"
#include "backends/cuda/host_tier.hpp"
#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

/// One layer's part of a page.
std::int64_t layer_page_bytes(const CacheLayer& layer, CacheFormat format);
std::int64_t page_bytes(const Program& program, CacheFormat format, Pool pool);

/// A pool's two tiers. The device's is [layer][page], which keeps the pages that one kernel reads within few TLB
/// entries; the host's is [page][layer].
class PoolMemory {
 public:
  PoolMemory(const Program& program, const PageOptions& options, Pool pool);

  [[nodiscard]] std::byte* device() const { return device_.get(); }
  void copy(const PageCopy& copy, cudaStream_t stream);
  void expect_spills(const Batch& batch);

 private:
  /// Layers of one size, whose parts of a page are one strided copy.
  struct Run {
    std::int64_t offset;  // In a page on the host.
    std::int64_t layer_bytes;
    int layers;
  };

  Pool pool_;
  int pages_;
  std::int64_t page_bytes_;
  std::vector<Run> runs_;
  DeviceMemory device_;
  HostTier host_;
};

class CacheMemory {
 public:
  CacheMemory(const Program& program, const PageOptions& options);

  [[nodiscard]] const PageOptions& options() const { return options_; }
  /// Where each of the program's cache layers starts on the device.
  [[nodiscard]] const std::vector<std::byte*>& layers() const { return layers_; }
  void copy(const PageCopy& copy, cudaStream_t stream) { pool(copy.pool).copy(copy, stream); }
  /// Readies the host's memory for the pages that may spill soon after this step.
  void expect_spills(const Batch& batch);

 private:
  PoolMemory& pool(Pool which) { return pools_.at(static_cast<int>(which)); }

  PageOptions options_;
  std::array<PoolMemory, 2> pools_;
  std::vector<std::byte*> layers_;
};

}  // namespace trelliq::cuda
