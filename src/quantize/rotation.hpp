#pragma once

#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// The format's Hadamard transform on both sides of a padded matrix. It is its own inverse.
void rotate(const Workshop& shop, GridView matrix);

}  // namespace trelliq::quantize
