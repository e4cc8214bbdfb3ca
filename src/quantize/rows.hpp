#pragma once

// Arithmetic on single rows.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "models/spec.hpp"

namespace trelliq::quantize {

using Floats = std::span<float>;
using ConstFloats = std::span<const float>;

/// In several partial sums, which lets the compiler use vectors.
inline float dot(ConstFloats a, ConstFloats b) {
  std::array<float, 16> sums{};
  std::size_t at = 0;
  for (; at + sums.size() <= a.size(); at += sums.size()) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += a[at + i] * b[at + i];
  }
  for (; at < a.size(); ++at) sums[0] += a[at] * b[at];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

inline void add_scaled(Floats to, ConstFloats from, float scale = 1) {
  for (std::size_t i = 0; i < from.size(); ++i) to[i] += scale * from[i];
}

inline void scale_by(Floats values, float scale) {
  for (float& value : values) value *= scale;
}

inline float median(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct Activated {
  float value;
  float slope;
};

/// Either activation of a language model is x * sigmoid(an odd polynomial).
inline Activated activate(Activation activation, float x) {
  const bool silu = activation == Activation::kSilu;
  const float gate = sigmoid(silu ? x : x * (kGeluLinear + kGeluCubic * x * x));
  return {x * gate, gate + x * gate * (1 - gate) * (silu ? 1 : kGeluLinear + 3 * kGeluCubic * x * x)};
}

/// In place.
inline void softmax(Floats values) {
  const float best = std::ranges::max(values);
  double total = 0;
  for (float& value : values) total += value = std::exp(value - best);
  scale_by(values, static_cast<float>(1 / total));
}

}  // namespace trelliq::quantize
