#pragma once

#include "checkpoint/tensor.hpp"

namespace trelliq {

/// A matrix with its rows and columns exchanged. It is held in memory from its first read until as many bytes as it
/// has were read, because each of its rows lies all over the original.
Tensor transpose(const Tensor& matrix);

}  // namespace trelliq
