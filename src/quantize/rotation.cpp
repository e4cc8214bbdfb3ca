#include "quantize/rotation.hpp"

#include "backends/cpu/cpu_backend.hpp"

namespace trelliq::quantize {

void rotate(const Workshop& shop, GridView matrix) {
  using exl3::kBlock;
  // Every instruction set gives the same bits.
  static const cpu::Kernels& kKernels = cpu::choose_kernels("auto");
  const int across = matrix.columns / kBlock;
  shop.for_each(matrix.rows / kBlock * across, [&](int index) {
    const GridView block = matrix.block({index / across * kBlock, kBlock}, {index % across * kBlock, kBlock});
    for (int half = 1; half < kBlock; half *= 2) {
      for (int row = 0; row < kBlock; ++row) {
        if ((row & half) != 0) continue;
        const std::span upper = block[row];
        const std::span lower = block[row + half];
        for (int column = 0; column < kBlock; ++column) {
          const float other = lower[column];
          lower[column] = upper[column] - other;
          upper[column] += other;
        }
      }
    }
    for (int row = 0; row < kBlock; ++row) {
      kKernels.hadamard(block[row].data());
      for (float& value : block[row]) value *= exl3::kHadamardScale;
    }
  });
}

}  // namespace trelliq::quantize
