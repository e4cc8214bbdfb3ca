#pragma once

#include <span>
#include <vector>

#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// Lowers the weights of rows that are many times the median's size. A sequence's first token often is, and would
/// otherwise count for more than all the rest. Throws if a row isn't finite.
void temper(const Workshop& shop, ConstGridView rows, std::span<float> weights);

/// Some tokens at the input of a matrix.
struct Sightings {
  Grid inputs;                 ///< In the model as quantized so far.
  std::vector<float> weights;  ///< For each token: what an error in its output is multiplied by.
  Grid source_inputs = {};     ///< In the source, if Moments::drifts().
  Grid residual_drift = {};    ///< If the output is added to the residual: the source's residual less this model's.
};

/// Sums over the calibration tokens, for the matrices that share an input x. The drift is what the source has in its
/// place, less x. Part of it can be told from x, and a matrix can then take that part back.
class Moments {
 public:
  /// For `tokens` in all, which must be well over `width` for their drift to mean anything. `residual_width` is 0
  /// unless sightings will have a residual.
  Moments(int width, int tokens, int residual_width = 0);

  [[nodiscard]] bool drifts() const { return !drift_.empty(); }
  void add(const Workshop& shop, Sightings sightings);
  /// After the last add().
  void finish(const Workshop& shop);
  /// Adds a broader sample's Hessian, with the weight of this many tokens. Both are finished.
  void blend(const Moments& broader, double tokens);

  /// The sum of x^T x.
  [[nodiscard]] ConstGridView hessian() const { return hessian_; }
  /// The tokens of equal weight that would tell as much.
  [[nodiscard]] double effective_tokens() const { return squares_ > 0 ? squares_ * squares_ / fourths_ : 0; }

  struct Misses {
    Grid by_input;                 ///< [outputs][inputs]: the sum of miss^T x.
    std::vector<double> energies;  ///< For each output: an estimate of the sum of miss^2.
  };
  /// How the `outputs` of a matrix, whose weights these are, miss the source's because of the drift.
  [[nodiscard]] Misses misses(const Workshop& shop, ConstGridView weights, Range outputs) const;

 private:
  Grid hessian_;
  Grid drift_;           // The sum of drift^T x.
  Grid residual_drift_;  // Likewise.
  int sample_every_;
  Grid sampled_drift_;  // Of single tokens.
  Grid sampled_residual_drift_;
  int tokens_ = 0;
  double squares_ = 0;  // Of the tokens' weights.
  double fourths_ = 0;
};

}  // namespace trelliq::quantize
