#include "engine/validation.hpp"

#include <algorithm>
#include <cctype>
#include <random>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

constexpr std::size_t kMaxStopStrings = 256;
constexpr std::size_t kMaxStopBytes = 1024;

void check_range(std::string_view name, float value, float most) {
  if (value >= 0 && value <= most) return;
  throw ArgumentError(concat(name, " must be from 0 to ", most, ", not ", value, "."));
}

void check_tokens(std::span<const TokenId> tokens, int vocab_size, std::string_view what) {
  const auto bad = std::ranges::find_if(tokens, [&](TokenId token) { return token < 0 || token >= vocab_size; });
  if (bad == tokens.end()) return;
  throw ArgumentError(concat("Token id ", *bad, ", at index ", bad - tokens.begin(), " of ", what,
                             ", is out of range: this model's ids are 0 to ", vocab_size - 1,
                             ". Encode the text with the model's own tokenizer."));
}

void check_stop_strings(const std::vector<std::string>& stops, const Vocabulary& vocabulary) {
  if (stops.size() > kMaxStopStrings) {
    throw ArgumentError(concat("There are ", stops.size(), " stop strings. Give at most ", kMaxStopStrings, "."));
  }
  for (const std::string& stop : stops) {
    if (stop.empty() || stop.size() > kMaxStopBytes) {
      throw ArgumentError(concat("A stop string must have 1 to ", kMaxStopBytes, " bytes, not ", stop.size(), "."));
    }
  }
  if (!stops.empty() && vocabulary.pieces.empty()) {
    throw ArgumentError("Stop strings need the model's tokenizer.json. Add it to the folder, or stop on token ids.");
  }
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

DrawSettings resolve_sampling(const Sampling& wanted, const Sampling& defaults) {
  const DrawSettings sampling = {.temperature = wanted.temperature.value_or(defaults.temperature.value()),
                                 .top_k = wanted.top_k.value_or(defaults.top_k.value()),
                                 .top_p = wanted.top_p.value_or(defaults.top_p.value()),
                                 .min_p = wanted.min_p.value_or(defaults.min_p.value())};
  check_range("temperature", sampling.temperature, 1e6F);
  check_range("top_p", sampling.top_p, 1);
  check_range("min_p", sampling.min_p, 1);
  if (sampling.top_k < 0) throw ArgumentError(concat("top_k must be 0, for all, or more, not ", sampling.top_k, "."));
  return sampling;
}

JobSettings resolve_request(const Request& request, const std::string& prompt_name, const ModelInfo& model,
                            const Vocabulary& vocabulary, int context) {
  check_prompt(request.prompt, prompt_name, model.vocab_size, context, 1);
  check_tokens(request.stop_tokens, model.vocab_size, "the stop tokens");
  check_stop_strings(request.stop_strings, vocabulary);
  const int max_tokens = request.max_tokens.value_or(context);
  if (max_tokens < 0) throw ArgumentError(concat("max_tokens must be 0 or more, not ", max_tokens, "."));

  JobSettings settings{.max_tokens = std::min(max_tokens, context - static_cast<int>(request.prompt.size())),
                       .sampling = resolve_sampling(request.sampling, model.sampling),
                       .seed = request.seed ? *request.seed : fresh_seed(),
                       .stop_tokens = request.stop_tokens,
                       .stop_strings = request.stop_strings,
                       .logprobs = request.logprobs};
  std::vector<TokenId>& stops = settings.stop_tokens;
  if (!request.ignore_eos) stops.insert(stops.end(), model.eos_tokens.begin(), model.eos_tokens.end());
  // Special tokens add no text, so a stop string that spells one would never match.
  for (const std::string& stop : request.stop_strings) {
    const auto special = vocabulary.special_tokens.find(stop);
    if (special != vocabulary.special_tokens.end()) stops.push_back(special->second);
  }
  std::ranges::sort(stops);
  return settings;
}

}  // namespace trelliq
