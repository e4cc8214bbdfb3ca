#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backends/draw.hpp"
#include "trelliq/sampling.hpp"

namespace trelliq {

/// A request's Sampling after validation.
struct SamplerSettings {
  /// None is off, and a temperature is above 0. A list of biases names each token once.
  std::vector<SamplingStep> steps = {};
  bool greedy = false;
  AdaptiveP adaptive_p = {};
};

/// Throws ArgumentError, naming the setting.
SamplerSettings resolve_sampling(Sampling wanted, const Sampling& defaults, int vocab_size);

/// Checks biases, and adds up those for the same token.
std::vector<Edit> edits_for(std::span<const TokenBias> biases, int vocab_size, std::string_view what);

/// Throws ArgumentError unless all are in the vocabulary.
void check_tokens(std::span<const TokenId> tokens, int vocab_size, std::string_view what);

}  // namespace trelliq
