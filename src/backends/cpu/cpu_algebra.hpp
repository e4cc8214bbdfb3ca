#pragma once

#include <vector>

#include "backends/algebra.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/trellis_search.hpp"

namespace trelliq::cpu {

class CpuAlgebra : public Algebra {
 public:
  CpuAlgebra(const Kernels& kernels, int threads);

 protected:
  void run(const DenseProduct& product) override;

 private:
  void run_search(int half_bits, std::span<const float> targets, std::span<std::uint16_t> states) override;
  void multiply_block(const DenseProduct& product, Range down, Range across, float* packed) const;

  const Kernels& kernels_;
  // One of each for every thread.
  HostBuffer packed_;
  std::vector<TrellisSearch> searches_;
};

}  // namespace trelliq::cpu
