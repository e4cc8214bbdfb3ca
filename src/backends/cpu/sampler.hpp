#pragma once

#include <span>

#include "backends/batch.hpp"

namespace trelliq::cpu {

/// `scratch` is as long as `logits`.
Sample draw(std::span<const float> logits, const Output& output, std::span<float> scratch);

}  // namespace trelliq::cpu
