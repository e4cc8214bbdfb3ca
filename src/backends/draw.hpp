#pragma once

// What a backend is told to do with a row of logits, as plain data that a device can read. Whatever depends on a
// sequence's history has been worked out by the engine, so a backend keeps no state for it.

#include <cstdint>

#include "core/math.hpp"
#include "trelliq/request.hpp"

namespace trelliq {

/// Sets of tokens are bits, as in Restriction::allowed, with a word for every drawable token.
TRELLIQ_HOST_DEVICE constexpr int mask_words(int tokens) { return ceil_div(tokens, 32); }
TRELLIQ_HOST_DEVICE inline bool has_token(const std::uint32_t* mask, TokenId token) {
  return (mask[token / 32] >> (token % 32) & 1) != 0;
}

struct Edit {
  TokenId token;
  float amount;
};

enum class StepKind : std::uint8_t {
  kShift,       ///< Adds each edit's amount.
  kRepetition,  ///< Applies that share of the penalty `value`.
  kTemperature,
  kTopK,  ///< Keeps `count`.
  kTopP,
  kTopPWithin,  ///< Without the token that crosses `value`, unless it is the best.
  kMinP,
  kTypical,
  kXtc,  ///< With the probability `value`.
};

/// Each step sees the distribution over the tokens that the steps before it have left.
struct DrawStep {
  StepKind kind = StepKind::kShift;
  float value = 0;
  int count = 0;
  const Edit* edits = nullptr;            ///< `count` of them, for different tokens.
  float threshold = 0;                    ///< For kXtc.
  const std::uint32_t* spared = nullptr;  ///< For kXtc.
};

// A constraint's biases are one more step.
constexpr int kMaxDrawSteps = kMaxSamplingSteps + 1;
/// A draw has at most this many edits for each token of the vocabulary, a mask in a step counting by its bytes.
constexpr int kMaxEditSteps = kMaxEditsPerToken + 1;

enum class Choice : std::uint8_t {
  kNone,
  kGiven,  ///< Only reports on `given`, and leaves the slot alone.
  kBest,
  kRandom,
  kAdaptive,  ///< Favours tokens whose probability is near `target`.
};

/// Only `values` need outlive Runner::draw().
struct Draw {
  Choice choice = Choice::kNone;
  int slot = 0;  ///< Keeps the token, for kLastDrawn.
  TokenId given = 0;
  int top_count = 0;
  float target = 0;
  int step_count = 0;
  std::uint64_t noise = 0;                 ///< Names the draw's random numbers.
  const std::uint32_t* allowed = nullptr;  ///< Null allows all.
  float* values = nullptr;                 ///< If set, host memory that gets the whole row by the time it is collected.
  DrawStep steps[kMaxDrawSteps];           // NOLINT(*-avoid-c-arrays): std::array isn't device code.
};

/// In place of a sample's token: the mask and the steps left none.
constexpr TokenId kNoToken = -1;

struct Sample {
  TokenId token = 0;
  float logprob = 0;      ///< NaN if the logits weren't finite; the rest then means nothing.
  float probability = 0;  ///< For Choice::kAdaptive: the token's, after the steps.
  /// The first Draw::top_count. Tokens that can't occur aren't listed: kNoToken fills up.
  TokenLogprob top[kMaxTopLogprobs];  // NOLINT(*-avoid-c-arrays)
};

}  // namespace trelliq
