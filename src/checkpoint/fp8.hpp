#pragma once

#include "checkpoint/config.hpp"
#include "checkpoint/tensor.hpp"

namespace trelliq {

/// Whether a config's `quantization_config` announces FP8 weights, in any of the ways that publishers do.
bool announces_fp8(const Config& quantization);

/// Replaces each FP8 tensor, and the scales beside it, by their product in BF16. That is computed as it is read.
void expand_fp8(TensorMap& tensors, const Config& quantization);

}  // namespace trelliq
