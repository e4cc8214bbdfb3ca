#pragma once

// From what errors cost in a matrix's own channels to the factors that steer its rounding.

#include <span>
#include <vector>

#include "quantize/block_ldl.hpp"

namespace trelliq::quantize {

/// Factors the Hessian of one side, after the scales and the rotation. `hessian` is symmetric and may lack the padding;
/// if it is empty, all channels count alike. `distortion` is that of the rounding.
BlockLdl shape_errors(const Workshop& shop, ConstGridView hessian, std::span<const float> scales, float distortion);

/// The same for each block of outputs. `hessian` is empty, or has a row for each of `scales`: its 128 entries within
/// its block, or only the one on the diagonal.
std::vector<BlockLdl> shape_output_errors(const Workshop& shop, ConstGridView hessian, std::span<const float> scales,
                                          float distortion);

}  // namespace trelliq::quantize
