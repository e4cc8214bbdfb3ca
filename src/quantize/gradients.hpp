#pragma once

// The gradient of a loss with respect to a segment's activations. It only steers the rounding, so an operation whose
// gradient is approximate makes a conversion a little worse, never wrong.

#include <functional>

#include "quantize/segments.hpp"
#include "quantize/text_rows.hpp"
#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// Is shown a matrix's inputs and the gradient at its outputs, for the tokens that use it. It may be called for several
/// experts at once.
using Observer =
    std::function<void(const Workshop& shop, MatrixId matrix, ConstGridView inputs, ConstGridView gradient)>;

/// The gradient at a segment's input, from that at its output.
Grid pull_back(Workshop& shop, const Program& program, const Segment& segment, const Text& text, ConstGridView input,
               Grid gradient, const Observer& observe);

}  // namespace trelliq::quantize
