#include "backends/cpu/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/sampling.hpp"

namespace trelliq::cpu {
namespace {

/// The lowest logit that may be drawn.
float lowest_kept(std::span<const float> logits, float best, const DrawSettings& sampling, std::span<float> scratch) {
  float floor = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) {
    floor = *(std::ranges::partial_sort_copy(logits, scratch.first(sampling.top_k), std::greater()).out - 1);
  }
  if (sampling.top_p < 1) {
    const auto mass_of = [&](float logit) { return relative_mass(logit, best, sampling.temperature); };
    std::uint64_t total = 0;
    auto end = scratch.begin();
    for (const float logit : logits) {
      const std::uint64_t mass = logit >= floor ? mass_of(logit) : 0;
      total += mass;
      if (mass != 0) *end++ = logit;
    }
    // A heap, since a few tokens usually hold the mass.
    std::make_heap(scratch.begin(), end);
    for (std::uint64_t kept = 0; kept < top_p_mass(total, sampling.top_p) && end != scratch.begin();) {
      floor = scratch.front();
      kept += mass_of(floor);
      std::pop_heap(scratch.begin(), end--);
    }
  }
  return std::max(floor, min_p_floor(sampling, best));
}

}  // namespace

Sample draw(std::span<const float> logits, const Output& output, std::span<float> scratch) {
  const float best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  if (!std::isfinite(total)) return {0, NAN};

  const DrawSettings& sampling = output.sampling;
  const float floor = truncates(sampling) ? lowest_kept(logits, best, sampling, scratch) : -INFINITY;
  TokenId winner = 0;
  float winning_score = -INFINITY;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < floor) continue;
    const float score = draw_score(logits[token], sampling.temperature, output.noise, token);
    if (score <= winning_score) continue;
    winner = token;
    winning_score = score;
  }
  return {winner, logits[winner] - best - static_cast<float>(std::log(total))};
}

}  // namespace trelliq::cpu
