#pragma once

// A token is drawn by adding Gumbel noise to the logits and taking the best. The noise is a hash of the draw and the
// token, so no state is kept, and a seed gives the same draws on every backend and in any batch.

#include <cmath>
#include <cstdint>

#include "backends/batch.hpp"
#include "core/math.hpp"

namespace trelliq {

TRELLIQ_HOST_DEVICE inline float draw_score(float logit, float temperature, std::uint64_t noise, TokenId token) {
  if (temperature == 0) return logit;
  // Small values of `uniform` make the winners, and that is where a float is precise.
  const float uniform = (static_cast<float>(mix_bits(noise + token) >> 32) + 0.5F) * 0x1p-32F;
  return logit - temperature * logf(-log1pf(-fminf(uniform, 1 - 0x1p-24F)));
}

/// Whether some tokens are excluded, so that the draw needs more than one look at each logit.
TRELLIQ_HOST_DEVICE inline bool truncates(const DrawSettings& sampling) {
  return sampling.temperature != 0 && (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0);
}

/// A token's probability relative to the best one's. In fixed point, so that sums don't depend on their order.
TRELLIQ_HOST_DEVICE inline std::uint64_t relative_mass(float logit, float best, float temperature) {
  return static_cast<std::uint64_t>(expf((logit - best) / temperature) * 0x1p40F);
}

/// The share of `total` that top-p keeps.
TRELLIQ_HOST_DEVICE inline std::uint64_t top_p_mass(std::uint64_t total, float top_p) {
  const auto mass = static_cast<std::uint64_t>(static_cast<double>(total) * top_p);
  return mass > 0 ? mass : 1;
}

/// The lowest logit that min-p keeps.
TRELLIQ_HOST_DEVICE inline float min_p_floor(const DrawSettings& sampling, float best) {
  return sampling.min_p > 0 ? best + sampling.temperature * logf(sampling.min_p) : -INFINITY;
}

}  // namespace trelliq
