#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trelliq/media.hpp"
#include "trelliq/sampling.hpp"

namespace trelliq {

constexpr int kMaxTopLogprobs = 100;

/// A reply is in a loop when its last `window` tokens are one passage over and over, at least `repeats` times.
struct LoopRule {
  int window = 0;  ///< 0 is off.
  int repeats = 2;
};

struct Request {
  std::vector<TokenId> prompt = {};
  std::optional<int> max_tokens = {};  ///< Unset: until a stop or the end of the context.
  Sampling sampling = {};
  std::optional<std::uint64_t> seed = {};  ///< Unset: a fresh one.
  std::vector<TokenId> stop_tokens = {};   ///< In addition to ModelInfo::eos_tokens.
  std::vector<std::string> stop_strings = {};
  bool ignore_eos = false;  ///< Don't stop at ModelInfo::eos_tokens.
  int min_tokens = 0;       ///< No stop token is drawn until the reply has this many, unless nothing else is allowed.
  /// When the reply spells one, in any case, it is rewound to the token where that began, and another is drawn there.
  std::vector<std::string> banned_strings = {};
  /// Draws the prompt's last token again, among the tokens that begin with its text, if there are longer ones. The
  /// reply's first token then stands for it, and has only the added text.
  bool token_healing = false;
  Constraint constraint = {};
  bool logprobs = false;
  bool prompt_logprobs = false;  ///< The whole prompt is then computed, whatever the cache holds.
  int top_logprobs = 0;          ///< The most likely tokens to list beside each log-probability. It implies `logprobs`.
  /// Their tokens take the places of the prompt's placeholders, in order. There must be one for each.
  std::vector<Media> media = {};
  LoopRule stop_on_loop = {};
  bool special_text = false;  ///< Spells out special tokens in the text, where stop and banned strings then see them.
  bool logits = false;        ///< Reports the logits that each token was drawn from.
  /// Adds events that have only `usage`: one when the request starts, and one for each step that leaves part of the
  /// prompt to compute.
  bool progress = false;
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

enum class FinishReason : std::uint8_t { kStop, kLength, kCancelled };

/// What made a reply end with FinishReason::kStop.
enum class StopCause : std::uint8_t { kToken, kString, kConstraint, kLoop };

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;  ///< Of the prompt: those that an earlier request had computed.
  int generated_tokens = 0;
  int proposed_drafts = 0;
  int accepted_drafts = 0;         ///< Each spared a step.
  double first_token_seconds = 0;  ///< From submission to the first token.
  double decode_seconds = 0;       ///< From the first token to the latest.
  double queued_seconds = 0;       ///< The part of `first_token_seconds` before the request started.
  int computed_tokens = 0;         ///< Of the prompt, so far, `cached_tokens` included.
};

/// What a request has produced since its previous event. Log-probabilities are the model's own, among the tokenizer's
/// tokens, before any constraint or sampling step.
struct Event {
  std::vector<TokenId> tokens;                          ///< Every token of the reply, a final stop token included.
  std::vector<float> logprobs;                          ///< If requested, one a token.
  std::vector<std::vector<TokenLogprob>> top_logprobs;  ///< If requested, one list a token, most likely first.
  /// If requested, all in the first event but for those of progress: one for each token of the prompt but the first.
  std::vector<float> prompt_logprobs;
  std::vector<std::vector<TokenLogprob>> prompt_top_logprobs;
  /// Valid UTF-8, without stops or, by default, special tokens. It can lag `tokens`: an unfinished character or the
  /// possible start of a stop string is held back. Empty if the model has no tokenizer.json.
  std::string text;
  std::optional<FinishReason> finish;  ///< Set on the last event.
  Usage usage;                         ///< Totals so far.
  /// For each token, how many bytes of `text` were certain once it was drawn. Any more were held back until the end.
  std::vector<int> text_ends;
  std::vector<float> logits;            ///< If requested, row-major [tokens.size(), vocab_size].
  std::optional<StopCause> stop_cause;  ///< Set with FinishReason::kStop. For kToken, that is the last of `tokens`.
  std::string stop_string;              ///< For StopCause::kString: the one that matched.
};

}  // namespace trelliq
