#include "engine/validation.hpp"

#include <algorithm>
#include <cctype>
#include <climits>
#include <random>
#include <utility>

#include "core/text.hpp"
#include "core/unicode.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

constexpr std::size_t kMaxStrings = 1024;
constexpr std::size_t kMaxStringBytes = 1024;

bool is_utf8(std::string_view text) {
  std::string decoded;
  std::string_view rest = text;
  for (const char32_t character : take_characters(rest)) append_utf8(decoded, character);
  return decoded == text;
}

void check_strings(const std::vector<std::string>& strings, std::string_view name, const Vocabulary& vocabulary) {
  if (strings.size() > kMaxStrings) {
    throw ArgumentError(concat("There are ", strings.size(), " ", name, ". Give at most ", kMaxStrings, "."));
  }
  for (const std::string& text : strings) {
    if (text.empty() || text.size() > kMaxStringBytes || !is_utf8(text)) {
      throw ArgumentError(concat("Each of the ", name, " must be 1 to ", kMaxStringBytes,
                                 " bytes of UTF-8, but one has ", text.size(), ": ", quote(text), "."));
    }
  }
  if (!strings.empty() && vocabulary.pieces.empty()) {
    throw ArgumentError(
        concat("The ", name, " need the model's tokenizer.json. Add it to the folder, or give token ids."));
  }
}

void check_counts(const Request& request) {
  const int max_tokens = request.max_tokens.value_or(INT_MAX);
  if (max_tokens < 0) throw ArgumentError(concat("max_tokens must be 0 or more, not ", max_tokens, "."));
  if (request.min_tokens < 0 || request.min_tokens > max_tokens) {
    throw ArgumentError(concat("min_tokens must be from 0 to max_tokens, not ", request.min_tokens, "."));
  }
  if (request.top_logprobs < 0 || request.top_logprobs > kMaxTopLogprobs) {
    throw ArgumentError(
        concat("top_logprobs must be from 0 to ", kMaxTopLogprobs, ", not ", request.top_logprobs, "."));
  }
  if (const auto [window, repeats] = request.stop_on_loop; window != 0 && (repeats < 2 || repeats > window)) {
    throw ArgumentError(concat("stop_on_loop needs at least 2 repeats, and a window of at least as many tokens, not ",
                               repeats, " in ", window, "."));
  }
}

/// Special tokens add no text, so a string that spells one would never match. This adds their ids to `tokens`.
void add_special_tokens(const std::vector<std::string>& strings, const Vocabulary& vocabulary,
                        std::vector<TokenId>& tokens) {
  for (const std::string& text : strings) {
    const auto special = vocabulary.special_tokens.find(text);
    if (special != vocabulary.special_tokens.end()) tokens.push_back(special->second);
  }
}

ReplyRules reply_rules(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary, int context) {
  ReplyRules rules = {
      .max_tokens = std::min(request.max_tokens.value_or(context), context - static_cast<int>(request.prompt.size())),
      .stop_tokens = request.stop_tokens,
      .stop_strings = request.stop_strings,
      .logprobs = request.logprobs || request.top_logprobs > 0,
      .top_logprobs = request.top_logprobs,
      .loop = request.stop_on_loop,
      .special_text = request.special_text,
      .logits = request.logits,
      .progress = request.progress};
  std::vector<TokenId>& stops = rules.stop_tokens;
  if (!request.ignore_eos) stops.insert(stops.end(), model.eos_tokens.begin(), model.eos_tokens.end());
  if (!request.special_text) add_special_tokens(request.stop_strings, vocabulary, stops);
  std::ranges::sort(stops);
  return rules;
}

bool heals(const Request& request, const Vocabulary& vocabulary) {
  if (!request.token_healing) return false;
  if (vocabulary.pieces.empty()) {
    throw ArgumentError("token_healing needs the model's tokenizer.json. Add it to the folder, or leave it out.");
  }
  if (request.prompt_logprobs) {
    throw ArgumentError("token_healing changes the prompt that prompt_logprobs would score. Leave one of them out.");
  }
  const std::string_view last = vocabulary.piece(request.prompt.back());
  const auto extends = [last](const std::string& piece) {
    return piece.size() > last.size() && piece.starts_with(last);
  };
  return request.prompt.size() > 1 && request.max_tokens != 0 && !last.empty() &&
         std::ranges::any_of(vocabulary.pieces, extends);
}

std::uint64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

}  // namespace

void check_prompt(std::span<const TokenId> prompt, const std::string& name, int vocab_size, int context, int reserved) {
  const std::string subject = static_cast<char>(std::toupper(name.front())) + name.substr(1);
  if (prompt.empty()) throw ArgumentError(subject + " is empty. Give at least one token.");
  if (std::ssize(prompt) > context - reserved) {
    throw ContextError(concat(subject, " has ", prompt.size(), " tokens, but the context holds ", context,
                              reserved > 0 ? ", the reply included" : "",
                              ". Shorten the prompt, or load the model with a larger context."));
  }
  check_tokens(prompt, vocab_size, name);
}

JobSettings resolve_request(Request request, const std::string& prompt_name, const ModelInfo& model,
                            const Vocabulary& vocabulary, int context, const MediaRules& media) {
  check_prompt(request.prompt, prompt_name, model.vocab_size, context, request.max_tokens == 0 ? 0 : 1);
  check_tokens(request.stop_tokens, model.vocab_size, "the stop tokens");
  check_strings(request.stop_strings, "stop strings", vocabulary);
  check_strings(request.banned_strings, "banned_strings", vocabulary);
  check_counts(request);
  add_special_tokens(request.banned_strings, vocabulary, request.sampling.banned_tokens);

  JobSettings settings;
  settings.media = MediaLayout(request.prompt, prompt_name, request.media, media);
  settings.reply = reply_rules(request, model, vocabulary, context);
  settings.sampling = resolve_sampling(std::move(request.sampling), model.sampling, model.vocab_size);
  settings.seed = request.seed ? *request.seed : fresh_seed();
  settings.min_tokens = request.min_tokens;
  settings.banned_strings = std::move(request.banned_strings);
  settings.constraint = std::move(request.constraint);
  if (heals(request, vocabulary) && settings.media.end() < std::ssize(request.prompt)) {
    settings.healed = request.prompt.back();
    request.prompt.pop_back();
  }
  settings.first_wanted = request.prompt_logprobs ? 0 : static_cast<int>(request.prompt.size()) - 1;
  settings.prompt = std::move(request.prompt);
  return settings;
}

}  // namespace trelliq
