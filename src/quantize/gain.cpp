#include "quantize/gain.hpp"

#include <utility>

#include "quantize/rates.hpp"
#include "quantize/rows.hpp"

namespace trelliq::quantize {
namespace {

/// A Gaussian's is 3. A strong component of low rank, as in many heads, survives the rotation with more.
constexpr double kHeavyKurtosis = 3.3;
constexpr float kCodebookReach = 3.4F;
constexpr float kGainStep = 0.87F;
constexpr int kMostGainSteps = 12;

/// The mean of term(weight), by rows in order.
template <class Term>
double mean_of(const Workshop& shop, ConstGridView weights, const Term& term) {
  std::vector<double> sums(weights.rows);
  shop.for_each(weights.rows, [&](int row) {
    for (const float weight : weights[row]) sums[row] += term(weight);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0) / weights.rows / weights.columns;
}

/// Tiles from the weakest to the strongest, as rings.
Grid sample_tiles(ConstGridView weights) {
  using exl3::kTile;
  const int across = weights.columns / kTile;
  const auto tile = [&](int index) {
    return weights.block({index / across * kTile, kTile}, {index % across * kTile, kTile});
  };
  std::vector<std::pair<float, int>> energies(weights.rows / kTile * across);
  for (int index = 0; index < std::ssize(energies); ++index) {
    energies[index].second = index;
    for (int row = 0; row < kTile; ++row) energies[index].first += dot(tile(index)[row], tile(index)[row]);
  }
  std::ranges::sort(energies);
  Grid rings(std::clamp(static_cast<int>(energies.size() / 64), 8, 256), exl3::kRing);
  for (int ring = 0; ring < rings.rows(); ++ring) {
    const ConstGridView chosen = tile(energies[energies.size() * (2 * ring + 1) / (2 * rings.rows())].second);
    for (int position = 0; position < exl3::kRing; ++position) {
      const auto [input, output] = exl3::place_of(position);
      rings[ring][position] = chosen[output][input];
    }
  }
  return rings;
}

/// What lies beyond the codebook is too rare for a sample to show, so it is counted over all the weights.
double error_at(const Workshop& shop, ConstGridView weights, Grid rings, int half_bits, float gain) {
  for (float& value : rings.values()) value = std::clamp(value * gain, -kCodebookReach, kCodebookReach);
  std::vector<std::uint16_t> states(rings.values().size());
  shop.algebra().search(half_bits, rings.values(), states);
  for (std::size_t i = 0; i < states.size(); ++i) rings.values()[i] -= exl3::mul1_weights()[states[i]];
  const double clipped = mean_of(shop, weights, [&](float weight) {
    const float excess = std::max(std::abs(weight) * gain - kCodebookReach, 0.0F);
    return excess * excess;
  });
  return (dot(rings.values(), rings.values()) / static_cast<double>(states.size()) + clipped) / (gain * gain);
}

}  // namespace

float choose_gain(const Workshop& shop, ConstGridView weights, int half_bits, double spread) {
  auto [gain, distortion] = facts_of(half_bits);
  if (mean_of(shop, weights, [](float x) { return x * x * x * x; }) > kHeavyKurtosis) {
    const Grid rings = sample_tiles(weights);
    double least = error_at(shop, weights, rings, half_bits, gain);
    for (int step = 0; step < kMostGainSteps; ++step, gain *= kGainStep) {
      const double error = error_at(shop, weights, rings, half_bits, gain * kGainStep);
      if (error >= least) break;
      least = error;
    }
  }
  // The targets' variance v is the weights' and the feedback's: v = 1 + v * distortion * (spread - 1).
  return gain * static_cast<float>(std::sqrt(std::max(1 - distortion * (spread - 1), 0.5)));
}

}  // namespace trelliq::quantize
