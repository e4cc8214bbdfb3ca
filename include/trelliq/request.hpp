#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace trelliq {

using TokenId = std::int32_t;

/// How the next token is drawn: temperature, then top-k, top-p and min-p. What is unset comes from ModelInfo::sampling.
struct Sampling {
  std::optional<float> temperature = {};  ///< 0 takes the most likely token.
  std::optional<int> top_k = {};          ///< Keeps the k most likely tokens and their ties; 0 keeps all.
  std::optional<float> top_p = {};        ///< Keeps the fewest most likely tokens that hold this much probability.
  std::optional<float> min_p = {};        ///< Drops tokens less likely than this share of the most likely one.
};

struct Request {
  std::vector<TokenId> prompt = {};
  std::optional<int> max_tokens = {};  ///< Unset: until a stop or the end of the context.
  Sampling sampling = {};
  std::optional<std::uint64_t> seed = {};  ///< Unset: a fresh one.
  std::vector<TokenId> stop_tokens = {};   ///< In addition to ModelInfo::eos_tokens.
  std::vector<std::string> stop_strings = {};
  bool ignore_eos = false;  ///< Don't stop at ModelInfo::eos_tokens.
  bool logprobs = false;
};

enum class FinishReason : std::uint8_t { kStop, kLength, kCancelled };

struct Usage {
  int prompt_tokens = 0;
  int generated_tokens = 0;
  double first_token_seconds = 0;  ///< From submission to the first token.
  double decode_seconds = 0;       ///< From the first token to the latest.
};

/// What a request has produced since its previous event.
struct Event {
  std::vector<TokenId> tokens;  ///< Every sampled token, a final stop token included.
  /// If requested, one a token: among the tokenizer's tokens, before temperature and truncation.
  std::vector<float> logprobs;
  /// Valid UTF-8, without special tokens and stops. It can lag `tokens`: an unfinished character or the possible
  /// start of a stop string is held back. Empty if the model has no tokenizer.json.
  std::string text;
  std::optional<FinishReason> finish;  ///< Set on the last event.
  Usage usage;                         ///< Totals so far.
};

}  // namespace trelliq
