#include "engine/sampler_settings.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <map>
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

void check_dry(const Dry& dry) {
  check_range("dry_multiplier", dry.multiplier, 0, kHuge);
  check_range("dry_base", dry.base, 1, kHuge);
  check_range("dry_allowed_length", dry.allowed_length, 1, kMaxDryLength);
  check_count("dry_range", dry.range);
  if (dry.breakers.size() > kMaxBreakers || std::ranges::count(dry.breakers, "") > 0) {
    throw ArgumentError(concat("dry_breakers must be at most ", kMaxBreakers, " strings, none of them empty."));
  }
}

std::vector<std::string> resolve_order(std::span<const std::string> wanted) {
  const std::vector<std::string> names = sampler_names();
  for (const std::string& name : wanted) {
    if (std::ranges::count(names, name) == 0) {
      throw ArgumentError(concat("sampler_order has ", quote(name), ". The steps are ", join(names), "."));
    }
    if (std::ranges::count(wanted, name) > 1) {
      throw ArgumentError(concat("sampler_order has ", quote(name), " twice. Name each step once."));
    }
  }
  std::vector<std::string> order;
  order.reserve(names.size());
  for (auto next = wanted.begin(); const std::string& name : names) {
    order.push_back(std::ranges::count(wanted, name) > 0 ? *next++ : name);
  }
  return order;
}

/// Checks a step, and gives the most edits that it puts in a draw; nothing if it is off.
class StepCheck {
 public:
  using Edits = std::optional<std::int64_t>;

  explicit StepCheck(int vocab_size) : vocab_size_(vocab_size) {}

  Edits operator()(step::LogitBias& step) const {
    const std::vector<Edit> edits = edits_for(step.biases, vocab_size_, "logit_bias");
    step.biases.clear();
    for (const auto [token, amount] : edits) step.biases.push_back({token, amount});
    return when(!edits.empty(), std::ssize(edits));
  }
  Edits operator()(const step::RepetitionPenalty& step) const {
    check_range("repetition_penalty", step.penalty, 1 / kHuge, kHuge);
    return of_penalty(step.penalty != 1, step.range, step.decay);
  }
  Edits operator()(const step::CountPenalty& step) const {
    check_range("presence_penalty", step.presence, -kHuge, kHuge);
    check_range("frequency_penalty", step.frequency, -kHuge, kHuge);
    return of_penalty(step.presence != 0 || step.frequency != 0, step.range, step.decay);
  }
  Edits operator()(const Dry& dry) const {
    check_dry(dry);
    return of_penalty(dry.multiplier != 0, dry.range, 0);
  }
  Edits operator()(const step::Temperature& step) const {
    check_range("temperature", step.temperature, 0, kHuge);
    return when(step.temperature != 1);
  }
  Edits operator()(const step::TopK& step) const {
    check_count("top_k", step.k);
    return when(step.k > 0);
  }
  Edits operator()(const step::TopP& step) const { return of_share("top_p", step.p, 1); }
  Edits operator()(const step::MinP& step) const { return of_share("min_p", step.p, 0); }
  Edits operator()(const step::TypicalP& step) const { return of_share("typical_p", step.p, 1); }
  Edits operator()(const Xtc& xtc) const {
    check_range("xtc_probability", xtc.probability, 0, 1);
    check_range("xtc_threshold", xtc.threshold, 0, 1);
    if (xtc.spared) check_tokens(*xtc.spared, vocab_size_, "the tokens that XTC spares");
    return when(xtc.probability > 0, ceil_div(mask_words(vocab_size_), 2));
  }

 private:
  static Edits when(bool on, std::int64_t edits = 0) { return on ? Edits(edits) : std::nullopt; }

  static Edits of_share(std::string_view name, float share, float off) {
    check_range(name, share, 0, 1);
    return when(share != off);
  }

  [[nodiscard]] Edits of_penalty(bool on, std::optional<int> range, int decay) const {
    check_count("penalty_range", range);
    check_count("penalty_decay", decay);
    const std::int64_t reach = std::int64_t{range.value_or(INT_MAX)} + decay;
    return when(on && reach > 0, std::min<std::int64_t>(reach, vocab_size_));
  }

  int vocab_size_;
};

/// The steps that the named fields stand for, without those that are off. A temperature of 0 comes last.
std::vector<SamplingStep> named_steps(Sampling wanted, const Sampling& defaults, int vocab_size) {
  const auto chosen = [&]<class T>(std::optional<T> Sampling::* field, T neutral) {
    return (wanted.*field).value_or((defaults.*field).value_or(neutral));
  };
  const float temperature = chosen(&Sampling::temperature, 1.0F);
  const std::optional<int> range = wanted.penalty_range;
  const int decay = wanted.penalty_decay;
  check_tokens(wanted.banned_tokens, vocab_size, "banned_tokens");
  step::LogitBias bans;
  for (const TokenId token : wanted.banned_tokens) bans.biases.push_back({token, -INFINITY});

  std::map<std::string, SamplingStep> edits;
  edits["logit_bias"] = step::LogitBias{std::move(wanted.logit_bias)};
  edits["banned_tokens"] = std::move(bans);
  edits["repetition_penalty"] = step::RepetitionPenalty{chosen(&Sampling::repetition_penalty, 1.0F), range, decay};
  edits["presence_penalty"] = step::CountPenalty{chosen(&Sampling::presence_penalty, 0.0F), 0, range, decay};
  edits["frequency_penalty"] = step::CountPenalty{0, chosen(&Sampling::frequency_penalty, 0.0F), range, decay};
  edits["dry"] = std::move(wanted.dry);
  std::map<std::string, SamplingStep> shapes;
  shapes["temperature"] = step::Temperature{temperature};
  shapes["top_k"] = step::TopK{chosen(&Sampling::top_k, 0)};
  shapes["top_p"] = step::TopP{chosen(&Sampling::top_p, 1.0F)};
  shapes["min_p"] = step::MinP{chosen(&Sampling::min_p, 0.0F)};
  shapes["typical_p"] = step::TypicalP{chosen(&Sampling::typical_p, 1.0F)};
  shapes["xtc"] = std::move(wanted.xtc);

  std::vector<SamplingStep> steps;
  for (const std::string& name : resolve_order(wanted.order)) {
    const bool is_edit = edits.contains(name);
    SamplingStep& step = (is_edit ? edits : shapes).at(name);
    if (std::visit(StepCheck(vocab_size), step) && (is_edit || temperature != 0)) steps.push_back(std::move(step));
  }
  if (temperature == 0) steps.emplace_back(step::Temperature{0});
  return steps;
}

/// Drops those that are off, and checks the others against the limits of a draw.
std::vector<SamplingStep> listed_steps(std::vector<SamplingStep> wanted, int vocab_size) {
  std::vector<SamplingStep> steps;
  std::int64_t all_edits = 0;
  for (SamplingStep& step : wanted) {
    const StepCheck::Edits edits = std::visit(StepCheck(vocab_size), step);
    if (!edits) continue;
    all_edits += *edits;
    steps.push_back(std::move(step));
  }
  if (std::ssize(steps) > kMaxSamplingSteps) {
    throw ArgumentError(concat("A sampler may have ", kMaxSamplingSteps, " steps, not ", steps.size(), "."));
  }
  if (const std::int64_t most = std::int64_t{kMaxEditsPerToken} * vocab_size; all_edits > most) {
    throw ArgumentError(concat("A sampler's steps may change ", most, " logits, and these could change ", all_edits,
                               ". Use fewer penalties, or give them ranges."));
  }
  return steps;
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
  check_range("adaptive_target", wanted.adaptive_p.target, 0, 1);
  check_range("adaptive_decay", wanted.adaptive_p.decay, 0, 1);
  SamplerSettings settings;
  settings.adaptive_p = wanted.adaptive_p;
  auto listed = std::exchange(wanted.steps, {});
  settings.steps = named_steps(std::move(wanted), listed ? Sampling() : defaults, vocab_size);
  if (listed) {
    if (!settings.steps.empty()) {
      throw ArgumentError("Sampling::steps replaces the other sampling options, and one is on. Make it a step.");
    }
    settings.steps = listed_steps(*std::move(listed), vocab_size);
  }

  float product = 1;  // As a backend carries it.
  for (auto next = settings.steps.begin(); next != settings.steps.end(); ++next) {
    if (const auto* step = std::get_if<step::Temperature>(&*next)) product *= step->temperature;
    check_range("The product of the temperatures", product, 0, kHuge);
    if (product > 0) continue;
    settings.steps.erase(next, settings.steps.end());
    settings.greedy = true;
    break;
  }
  return settings;
}

}  // namespace trelliq
