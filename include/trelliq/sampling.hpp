#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace trelliq {

using TokenId = std::int32_t;

struct TokenBias {
  TokenId token = 0;
  float bias = 0;  ///< Added to the token's logit. Minus infinity bans it.
};

/// Penalizes a token that would extend a repeat of n tokens by multiplier * base^(n - allowed_length).
struct Dry {
  float multiplier = 0;  ///< 0 is off.
  float base = 1.75F;
  int allowed_length = 2;
  std::optional<int> range = {};  ///< The newest tokens to search. Unset: all.
  /// A repeat doesn't reach across a special token, or a token that contains one of these.
  std::vector<std::string> breakers = {"\n", ":", "\"", "*"};
};

/// "Exclude top choices": with this probability, drops the tokens at least `threshold` likely, but for the least likely
/// of them.
struct Xtc {
  float probability = 0;  ///< 0 is off.
  float threshold = 0.1F;
  /// The tokens that take no part. Unset: special tokens, end tokens and those with a newline.
  std::optional<std::vector<TokenId>> spared = {};
};

/// Replaces the final draw with one that favours tokens about `target` likely, steering by its earlier choices.
struct AdaptiveP {
  float target = 1;  ///< 1 is off.
  float decay = 0.9F;
};

/// The parts of Sampling::steps. They work as the fields of Sampling do.
namespace step {

struct LogitBias {
  std::vector<TokenBias> biases = {};
};

struct RepetitionPenalty {
  float penalty = 1;
  std::optional<int> range = {};
  int decay = 0;
};

struct CountPenalty {
  float presence = 0;
  float frequency = 0;
  std::optional<int> range = {};
  int decay = 0;
};

struct Temperature {
  float temperature = 1;  ///< 0 takes the most likely token, and skips the later steps.
};

struct TopK {
  int k = 0;
};

struct TopP {
  float p = 1;
  /// If false, the token that takes the sum to p is dropped with its ties, unless it is the most likely.
  bool keep_crossing = true;
};

struct MinP {
  float p = 0;
};

struct TypicalP {
  float p = 1;
};

}  // namespace step

using SamplingStep = std::variant<step::LogitBias, step::RepetitionPenalty, step::CountPenalty, Dry, step::Temperature,
                                  step::TopK, step::TopP, step::MinP, step::TypicalP, Xtc>;

// These limits count the steps that aren't off.
constexpr int kMaxSamplingSteps = 24;
/// The steps may change this many times the vocabulary's logits. A penalty without a range counts for all of them.
constexpr int kMaxEditsPerToken = 6;

/// How the next token is drawn. Of the first eight, what is unset comes from ModelInfo::sampling.
struct Sampling {
  std::optional<float> temperature = {};  ///< 0 takes the most likely token after biases and penalties.
  std::optional<int> top_k = {};          ///< Keeps the k most likely tokens and their ties; 0 keeps all.
  std::optional<float> top_p = {};        ///< Keeps the fewest most likely tokens that hold this much probability.
  std::optional<float> min_p = {};        ///< Drops tokens less likely than this share of the most likely one.
  std::optional<float> typical_p = {};    ///< As top_p, for the tokens whose surprise is nearest the entropy.
  std::optional<float> repetition_penalty = {};  ///< Divides a seen token's logit, or multiplies a negative one.
  std::optional<float> presence_penalty = {};    ///< Taken off a seen token's logit once.
  std::optional<float> frequency_penalty = {};   ///< Taken off it for each time that it was seen.
  /// The newest tokens, of prompt and reply, that the three penalties see in full. Unset: all.
  std::optional<int> penalty_range = {};
  int penalty_decay = 0;  ///< Before the range, a token's weight falls to 0 over this many more.
  Dry dry = {};
  Xtc xtc = {};
  AdaptiveP adaptive_p = {};
  std::vector<TokenBias> logit_bias = {};
  std::vector<TokenId> banned_tokens = {};
  /// Names from sampler_names(). Those steps trade places to run in this order; the others keep theirs.
  std::vector<std::string> order = {};
  /// Exactly the steps to run, in any order and with repeats. The model's defaults then play no part, and of the fields
  /// above only `adaptive_p` may be on.
  std::optional<std::vector<SamplingStep>> steps = {};
};

/// The sampling steps, in their default order.
std::vector<std::string> sampler_names();

/// What a Constraint says about the next token. It applies before every sampling step.
struct Restriction {
  /// Bit t % 32 of word t / 32 allows token t; missing words allow none. Empty: all are allowed.
  std::vector<std::uint32_t> allowed = {};
  std::vector<TokenBias> biases = {};
  bool finished = false;  ///< Ends the reply here, with FinishReason::kStop.
};

/// Called before each token with the reply so far, on a worker thread, while the model computes that token's logits.
/// One request's calls never overlap. After a rewind the reply is shorter than before. An exception fails only this
/// request, and one that takes longer than a step makes this request sit steps out. It may call the engine.
using Constraint = std::function<Restriction(std::span<const TokenId> reply)>;

}  // namespace trelliq
