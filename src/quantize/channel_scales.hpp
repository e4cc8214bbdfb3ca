#pragma once

#include <vector>

#include "checkpoint/matrix.hpp"
#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// Signed scales that leave every row and column of a matrix with the same mean square, and its rotation with about 1.
/// They are zero on the padding. The inputs' are fp16 numbers and carry the weights' size; the outputs' lie around 1.
struct ChannelScales {
  std::vector<float> inputs;
  std::vector<float> outputs;
};

ChannelScales balance(const Workshop& shop, const Matrix& matrix);

}  // namespace trelliq::quantize
