#include "quantize/moments.hpp"

#include "quantize/rows.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {
namespace {

constexpr float kMostSize = 8;  // In medians.
constexpr int kSampledTokens = 512;
constexpr int kLeastTokensAChannel = 2;
/// Times the channels over the tokens: the share by which the diagonal is raised.
constexpr double kDoubt = 0.4;

}  // namespace

void temper(const Workshop& shop, ConstGridView rows, std::span<float> weights) {
  std::vector<float> sizes(rows.rows);
  shop.for_each(rows.rows, [&](int row) { sizes[row] = std::sqrt(dot(rows[row], rows[row])); });
  if (!std::ranges::all_of(sizes, [](float size) { return std::isfinite(size); })) {
    throw CheckpointError(
        "The model's activations are not finite on the calibration text. Check that the source runs.");
  }
  const float most = kMostSize * median(sizes);
  for (int row = 0; row < rows.rows; ++row) {
    if (sizes[row] * weights[row] > most && most > 0) weights[row] = most / sizes[row];
  }
}

Moments::Moments(int width, int tokens, int residual_width)
    : hessian_(width, width), sample_every_(tokens / kSampledTokens | 1) {
  if (tokens < kLeastTokensAChannel * width) return;
  drift_ = Grid(width, width);
  residual_drift_ = Grid(residual_width, width);
  sampled_drift_ = Grid(ceil_div(tokens, sample_every_), width);
  sampled_residual_drift_ = Grid(sampled_drift_.rows(), residual_width);
}

void Moments::add(const Workshop& shop, Sightings sightings) {
  Grid& inputs = sightings.inputs;
  Grid& drift = sightings.source_inputs;
  Grid& residual = sightings.residual_drift;
  temper(shop, inputs, sightings.weights);
  shop.for_each(inputs.rows(), [&](int row) {
    const auto weigh = [&](Floats values, Grid& sample) {
      scale_by(values, sightings.weights[row]);
      const int token = tokens_ + row;
      if (token % sample_every_ == 0) std::ranges::copy(values, sample[token / sample_every_].begin());
    };
    if (drifts()) {
      add_scaled(drift[row], inputs[row], -1);
      weigh(drift[row], sampled_drift_);
    }
    if (!residual_drift_.empty()) weigh(residual[row], sampled_residual_drift_);
    scale_by(inputs[row], sightings.weights[row]);
  });
  shop.multiply({hessian_, turned(inputs), inputs, 1, true});
  if (drifts()) shop.multiply({drift_, turned(drift), inputs});
  if (!residual_drift_.empty()) shop.multiply({residual_drift_, turned(residual), inputs});
  tokens_ += inputs.rows();
  for (const double weight : sightings.weights) {
    squares_ += weight * weight;
    fourths_ += weight * weight * weight * weight;
  }
}

void Moments::finish(const Workshop& shop) {
  constexpr int kBand = 32;  // Rows that are walked together, so that whole cache lines are read.
  shop.for_each(ceil_div(hessian_.rows(), kBand), [&](int band) {
    for (int column = band * kBand; column < hessian_.rows(); ++column) {
      for (int row = band * kBand; row < std::min(column, (band + 1) * kBand); ++row) {
        hessian_[row][column] = hessian_[column][row];
      }
    }
  });
  if (tokens_ == 0) return;
  // Few tokens leave directions that they never saw, and that other text will use.
  const auto doubt = static_cast<float>(kDoubt * hessian_.rows() / effective_tokens());
  for (int i = 0; i < hessian_.rows(); ++i) hessian_[i][i] *= 1 + doubt;
}

void Moments::blend(const Moments& broader, double tokens) {
  const double typical_square = squares_ > 0 ? fourths_ / squares_ : 1;
  add_scaled(hessian_.values(), broader.hessian_.values(),
             static_cast<float>(tokens * typical_square / broader.squares_));
}

Moments::Misses Moments::misses(const Workshop& shop, ConstGridView weights, Range outputs) const {
  Misses misses = {shop.product(weights, drift_), std::vector<double>(outputs.count)};
  Grid sampled = shop.product(sampled_drift_, turned(weights));
  const bool with_residual = !residual_drift_.empty();
  for (int row = 0; with_residual && row < outputs.count; ++row) {
    add_scaled(misses.by_input[row], residual_drift_[outputs.first + row]);
  }
  for (int token = 0; token < sampled.rows(); ++token) {
    if (with_residual) add_scaled(sampled[token], sampled_residual_drift_[token].subspan(outputs.first, outputs.count));
    for (int i = 0; i < outputs.count; ++i) misses.energies[i] += double{sampled[token][i]} * sampled[token][i];
  }
  for (double& energy : misses.energies) energy *= sample_every_;
  return misses;
}

}  // namespace trelliq::quantize
