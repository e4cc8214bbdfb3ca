#pragma once

#include <vector>

#include "checkpoint/matrix.hpp"
#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// Ranges of a matrix's outputs, in whole blocks but for the last, each small enough to hold a few times over.
std::vector<Range> panels_of(const Matrix& matrix);

/// The weights of some outputs of an unquantized matrix, as [outputs][inputs].
Grid read_panel(const Matrix& matrix, Range outputs);

/// All the weights of any matrix, as [outputs][inputs].
Grid read_weights(const Workshop& shop, const Matrix& matrix);

}  // namespace trelliq::quantize
