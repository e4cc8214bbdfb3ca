#pragma once

#include <cstdint>

#include "backends/cpu/kernels.hpp"
#include "core/host_memory.hpp"

namespace trelliq::cpu {

/// Algebra::search() for one ring at a time, on one thread.
class TrellisSearch {
 public:
  explicit TrellisSearch(const Kernels& kernels);

  void run(exl3::Format format, const float* targets, std::uint16_t* states);

 private:
  [[nodiscard]] float* costs_before(int step) const { return costs_.data<float>() + step * stride_; }
  void forward(int start);
  int trace_back(int start, int steps, int overlap, std::uint16_t* states) const;

  const Kernels& kernels_;
  HostBuffer costs_;
  exl3::Format format_;
  std::int64_t stride_ = 0;
  const float* targets_ = nullptr;
};

}  // namespace trelliq::cpu
