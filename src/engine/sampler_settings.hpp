#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backends/draw.hpp"
#include "trelliq/sampling.hpp"

namespace trelliq {

/// In the default order.
enum class SamplerStep : std::uint8_t {
  kLogitBias,
  kBannedTokens,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kDry,
  kTemperature,
  kTopK,
  kTopP,
  kMinP,
  kTypicalP,
  kXtc,
};

/// A request's Sampling after validation.
struct SamplerSettings {
  Sampling values = {};  ///< With the model's defaults filled in, and its lists moved to the edits below.
  std::vector<SamplerStep> order = {};
  std::vector<Edit> biases = {};
  std::vector<Edit> bans = {};
};

/// Throws ArgumentError, naming the setting.
SamplerSettings resolve_sampling(Sampling wanted, const Sampling& defaults, int vocab_size);

/// Checks biases, and adds up those for the same token.
std::vector<Edit> edits_for(std::span<const TokenBias> biases, int vocab_size, std::string_view what);

/// Throws ArgumentError unless all are in the vocabulary.
void check_tokens(std::span<const TokenId> tokens, int vocab_size, std::string_view what);

}  // namespace trelliq
