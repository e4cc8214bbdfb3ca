#pragma once

// The entry points of the quantizer's kernels. They only queue work, and report failures as exceptions.

#include <cstdint>

#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

/// A compact matrix on the device, whose element (i, term) lies at i * depth + term or, by term, at term * count + i.
struct DenseOperand {
  const float* values;
  int count;
  bool by_term;
};

/// out[i][j] = (adds ? out[i][j] : 0) + the sum over `depth` terms of a(i, term) * b(j, term), in their order.
void launch_dense_product(DenseOperand a, DenseOperand b, int depth, bool adds, float* out, cudaStream_t stream);

struct SearchJob {
  int half_bits;
  int rings;
  const float* targets;
  std::uint16_t* states;
  std::byte* history;  ///< search_history_bytes() for each thread block.
};

std::int64_t search_history_bytes(int half_bits);
void launch_search(const SearchJob& job, int blocks, cudaStream_t stream);

}  // namespace trelliq::cuda
