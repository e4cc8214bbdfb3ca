#pragma once

#include <span>

#include "backends/draw.hpp"

namespace trelliq::cpu {

/// The floats of scratch that a draw needs for each logit.
constexpr int kDrawScratch = 4;

void draw(std::span<const float> logits, const Draw& draw, float* scratch, Sample& sample);

}  // namespace trelliq::cpu
