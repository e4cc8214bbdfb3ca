#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/matrix.hpp"
#include "quantize/moments.hpp"

namespace trelliq::quantize {

/// The tensors of one EXL3 matrix.
struct Quantized {
  std::vector<std::uint32_t> trellis;
  std::vector<std::uint16_t> input_scales;
  std::vector<std::uint16_t> output_scales;
};

/// What errors cost. Without either part, all of that side's channels count alike.
struct Sensitivity {
  const Moments* inputs = nullptr;
  ConstGridView outputs = {};  ///< As shape_output_errors() takes it.
};

/// Quantizes a plain matrix with the mul1 codebook, and adds its padded weights to the meter.
Quantized quantize_matrix(const Workshop& shop, const Matrix& matrix, int half_bits, const Sensitivity& sensitivity);

}  // namespace trelliq::quantize
