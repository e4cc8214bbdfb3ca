#include "engine/sampler_settings.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

constexpr float kHuge = 1e6F;
constexpr float kLargestBias = 1e30F;
constexpr int kMaxDryLength = 100;
constexpr std::size_t kMaxBreakers = 256;

template <class Number>
void check_range(std::string_view name, Number value, double least, double most) {
  if (value >= static_cast<Number>(least) && value <= static_cast<Number>(most)) return;
  throw ArgumentError(concat(name, " must be from ", least, " to ", most, ", not ", value, "."));
}

void check_count(std::string_view name, std::optional<int> value) {
  if (value.value_or(0) < 0) throw ArgumentError(concat(name, " must be 0 or more, not ", *value, "."));
}

void fill(std::string_view name, std::optional<float>& value, std::optional<float> advised, float neutral, double least,
          double most) {
  value = value.value_or(advised.value_or(neutral));
  check_range(name, *value, least, most);
}

void check_dry(const Dry& dry) {
  check_range("dry_multiplier", dry.multiplier, 0, kHuge);
  check_range("dry_base", dry.base, 1, kHuge);
  check_range("dry_allowed_length", dry.allowed_length, 1, kMaxDryLength);
  check_count("dry_range", dry.range);
  if (dry.breakers.size() > kMaxBreakers || std::ranges::count(dry.breakers, "") > 0) {
    throw ArgumentError(concat("dry_breakers must be at most ", kMaxBreakers, " strings, none of them empty."));
  }
}

std::vector<SamplerStep> resolve_order(std::span<const std::string> wanted) {
  const std::vector<std::string> names = sampler_names();
  for (const std::string& name : wanted) {
    if (std::ranges::count(names, name) == 0) {
      throw ArgumentError(concat("sampler_order has ", quote(name), ". The steps are ", join(names), "."));
    }
    if (std::ranges::count(wanted, name) > 1) {
      throw ArgumentError(concat("sampler_order has ", quote(name), " twice. Name each step once."));
    }
  }
  std::vector<SamplerStep> order;
  for (auto next = wanted.begin(); const std::string& name : names) {
    const std::string& placed = std::ranges::count(wanted, name) > 0 ? *next++ : name;
    order.push_back(static_cast<SamplerStep>(std::ranges::find(names, placed) - names.begin()));
  }
  return order;
}

}  // namespace

std::vector<std::string> sampler_names() {
  return {"logit_bias",
          "banned_tokens",
          "repetition_penalty",
          "presence_penalty",
          "frequency_penalty",
          "dry",
          "temperature",
          "top_k",
          "top_p",
          "min_p",
          "typical_p",
          "xtc"};
}

void check_tokens(std::span<const TokenId> tokens, int vocab_size, std::string_view what) {
  const auto bad = std::ranges::find_if(tokens, [&](TokenId token) { return token < 0 || token >= vocab_size; });
  if (bad == tokens.end()) return;
  throw ArgumentError(concat("Token id ", *bad, ", at index ", bad - tokens.begin(), " of ", what,
                             ", is out of range: this model's ids are 0 to ", vocab_size - 1,
                             ". Encode the text with the model's own tokenizer."));
}

std::vector<Edit> edits_for(std::span<const TokenBias> biases, int vocab_size, std::string_view what) {
  std::vector<TokenId> tokens(biases.size());
  std::ranges::transform(biases, tokens.begin(), &TokenBias::token);
  check_tokens(tokens, vocab_size, what);
  std::vector<TokenBias> sorted(biases.begin(), biases.end());
  if (!std::ranges::is_sorted(tokens)) std::ranges::stable_sort(sorted, {}, &TokenBias::token);
  std::vector<Edit> edits;
  for (const auto [token, bias] : sorted) {
    if (std::isnan(bias) || bias == INFINITY) {
      throw ArgumentError(concat("The bias for token ", token, " in ", what, " is ", bias,
                                 ". Give a finite number, or minus infinity to ban the token."));
    }
    if (edits.empty() || edits.back().token != token) edits.push_back({token, 0});
    edits.back().amount += std::isinf(bias) ? bias : std::clamp(bias, -kLargestBias, kLargestBias);
  }
  return edits;
}

SamplerSettings resolve_sampling(Sampling wanted, const Sampling& defaults, int vocab_size) {
  fill("temperature", wanted.temperature, defaults.temperature, 1, 0, kHuge);
  fill("top_p", wanted.top_p, defaults.top_p, 1, 0, 1);
  fill("min_p", wanted.min_p, defaults.min_p, 0, 0, 1);
  fill("typical_p", wanted.typical_p, defaults.typical_p, 1, 0, 1);
  fill("repetition_penalty", wanted.repetition_penalty, defaults.repetition_penalty, 1, 1 / kHuge, kHuge);
  fill("presence_penalty", wanted.presence_penalty, defaults.presence_penalty, 0, -kHuge, kHuge);
  fill("frequency_penalty", wanted.frequency_penalty, defaults.frequency_penalty, 0, -kHuge, kHuge);
  wanted.top_k = wanted.top_k.value_or(defaults.top_k.value_or(0));
  check_count("top_k", wanted.top_k);
  check_count("penalty_range", wanted.penalty_range);
  check_count("penalty_decay", wanted.penalty_decay);
  check_dry(wanted.dry);
  check_range("xtc_probability", wanted.xtc.probability, 0, 1);
  check_range("xtc_threshold", wanted.xtc.threshold, 0, 1);
  check_range("adaptive_target", wanted.adaptive_p.target, 0, 1);
  check_range("adaptive_decay", wanted.adaptive_p.decay, 0, 0.99);

  std::vector<TokenBias> bans;
  for (const TokenId token : std::exchange(wanted.banned_tokens, {})) bans.push_back({token, -INFINITY});
  // One by one: GCC 12 destroys a braced struct's members twice if one of its initializers throws.
  SamplerSettings settings;
  settings.order = resolve_order(std::exchange(wanted.order, {}));
  settings.biases = edits_for(std::exchange(wanted.logit_bias, {}), vocab_size, "logit_bias");
  settings.bans = edits_for(bans, vocab_size, "banned_tokens");
  settings.values = std::move(wanted);
  return settings;
}

}  // namespace trelliq
