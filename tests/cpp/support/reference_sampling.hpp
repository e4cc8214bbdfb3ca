#pragma once

// The plain definition of every sampling step, in doubles.

#include <set>
#include <span>

#include "support/reference.hpp"
#include "trelliq/sampling.hpp"

namespace trelliq::test {

struct SamplingContext {
  std::vector<TokenId> history;
  std::set<TokenId> breakers;  ///< DRY's.
  std::set<TokenId> spared;    ///< By XTC.
  Vector chosen;               ///< For adaptive-p: the probabilities of the earlier choices.
};

/// The probability of drawing each token. `order` or `steps` must have every step that is on, and what is unset is off.
Vector reference_distribution(Vector logits, const Sampling& sampling, const SamplingContext& context);

}  // namespace trelliq::test
