#pragma once

#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// What to multiply rotated weights by, whose mean square is 1, for the least error at a rate. `spread` is the factor
/// by which feedback raises the variance of the errors.
float choose_gain(const Workshop& shop, ConstGridView weights, int half_bits, double spread);

}  // namespace trelliq::quantize
