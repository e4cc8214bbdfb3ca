#include "support/reference_sampling.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

namespace trelliq::test {
namespace {

Vector softmax(const Vector& logits) {
  Vector p = log_softmax(logits);
  for (double& value : p) value = std::exp(value);
  return p;
}

/// Keeps tokens from the highest rank down, with their ties, until enough(count, probability).
template <class Enough>
void keep_highest(Vector& logits, const Vector& ranks, const Enough& enough) {
  const Vector p = softmax(logits);
  std::vector<std::size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](std::size_t token) { return ranks[token]; });
  std::size_t count = 1;
  for (double mass = p[order[0]]; count < order.size() && !enough(count, mass);) mass += p[order[count++]];
  const double lowest = ranks[order[count - 1]];
  for (std::size_t token = 0; token < logits.size(); ++token) {
    if (ranks[token] < lowest) logits[token] = -INFINITY;
  }
}

class Steps {
 public:
  Steps(Vector& logits, const Sampling& sampling, const SamplingContext& context)
      : logits_(logits), sampling_(sampling), context_(context) {}

  void apply(const std::string& name) {
    if (name == "logit_bias") {
      for (const auto [token, bias] : sampling_.logit_bias) logits_[token] += bias;
    }
    if (name == "banned_tokens") {
      for (const TokenId token : sampling_.banned_tokens) logits_[token] = -INFINITY;
    }
    if (name.ends_with("_penalty")) penalize(name);
    if (name == "dry") dry();
    if (sampling_.temperature == 0) return;
    if (name == "temperature") {
      for (double& logit : logits_) logit /= sampling_.temperature.value();
    }
    if (name == "top_k") {
      keep_highest(logits_, Vector(logits_), [&](std::int64_t count, double) { return count >= sampling_.top_k; });
    }
    if (name == "top_p") {
      keep_highest(logits_, Vector(logits_), [&](std::size_t, double mass) { return mass >= sampling_.top_p; });
    }
    if (name == "min_p") {
      const double floor = std::ranges::max(logits_) + std::log(sampling_.min_p.value());
      std::ranges::replace_if(logits_, [floor](double logit) { return logit < floor; }, -INFINITY);
    }
    if (name == "typical_p") typical();
    if (name == "xtc") xtc();
  }

 private:
  void penalize(const std::string& name) {
    const double range = sampling_.penalty_range.value_or(1 << 30);
    std::map<TokenId, Vector> weights;
    for (std::size_t place = 0; place < context_.history.size(); ++place) {
      const auto distance = static_cast<double>(context_.history.size() - place);
      const double weight = distance <= range ? 1 : 1 - (distance - range) / std::max(sampling_.penalty_decay, 1);
      if (weight > 0) weights[context_.history[place]].push_back(weight);
    }
    for (const auto& [token, seen] : weights) {
      double& logit = logits_[token];
      const double most = std::ranges::max(seen);
      if (name == "presence_penalty") logit -= sampling_.presence_penalty.value() * most;
      if (name == "frequency_penalty") {
        logit -= sampling_.frequency_penalty.value() * std::accumulate(seen.begin(), seen.end(), 0.0);
      }
      if (name == "repetition_penalty" && std::isfinite(logit)) {
        const double penalty = sampling_.repetition_penalty.value();
        logit = (1 - most) * logit + most * (logit > 0 ? logit / penalty : logit * penalty);
      }
    }
  }

  void dry() {
    const Dry& dry = sampling_.dry;
    const std::vector<TokenId>& all = context_.history;
    const std::vector seen(all.end() - std::min<std::int64_t>(std::ssize(all), dry.range.value_or(1 << 30)), all.end());
    std::map<TokenId, int> longest;
    for (int length = dry.allowed_length; length < std::ssize(seen); ++length) {
      const std::span ending = std::span(seen).last(length);
      if (std::ranges::any_of(ending, [&](TokenId token) { return context_.breakers.contains(token); })) break;
      for (int next = length; next < std::ssize(seen); ++next) {
        if (std::ranges::equal(std::span(seen).subspan(next - length, length), ending)) longest[seen[next]] = length;
      }
    }
    for (const auto& [token, length] : longest) {
      if (!context_.breakers.contains(token)) {
        logits_[token] -= dry.multiplier * std::pow(dry.base, length - dry.allowed_length);
      }
    }
  }

  void typical() {
    const Vector logprobs = log_softmax(logits_);
    double entropy = 0;
    for (const double log : logprobs) entropy -= std::isfinite(log) ? std::exp(log) * log : 0;
    Vector nearness;
    for (const double log : logprobs) nearness.push_back(-std::abs(-log - entropy));
    keep_highest(logits_, nearness, [&](std::size_t, double mass) { return mass >= sampling_.typical_p; });
  }

  /// The mixture of excluding and not.
  void xtc() {
    const Vector p = softmax(logits_);
    std::vector<TokenId> top;
    for (TokenId token = 0; token < std::ssize(p); ++token) {
      if (p[token] < sampling_.xtc.threshold) continue;
      const auto& spared = sampling_.xtc.spared;
      if (spared ? std::ranges::count(*spared, token) == 0 : !context_.spared.contains(token)) top.push_back(token);
    }
    if (top.empty()) return;
    top.erase(std::ranges::min_element(top, {}, [&](TokenId token) { return p[token]; }));
    for (const TokenId token : top) logits_[token] = -INFINITY;
    const Vector excluding = softmax(logits_);
    const double chance = sampling_.xtc.probability;
    for (std::size_t i = 0; i < p.size(); ++i) logits_[i] = std::log((1 - chance) * p[i] + chance * excluding[i]);
  }

  Vector& logits_;
  const Sampling& sampling_;
  const SamplingContext& context_;
};

/// Runs a listed step as the named ones that it stands for.
struct ListedStep {
  Vector& logits;
  const SamplingContext& context;
  bool greedy = false;

  void run(const Sampling& sampling) {
    for (const std::string& name : sampling.order) Steps(logits, sampling, context).apply(name);
  }

  void operator()(const step::LogitBias& step) { run({.logit_bias = step.biases, .order = {"logit_bias"}}); }
  void operator()(const step::RepetitionPenalty& step) {
    run({.repetition_penalty = step.penalty,
         .penalty_range = step.range,
         .penalty_decay = step.decay,
         .order = {"repetition_penalty"}});
  }
  void operator()(const step::CountPenalty& step) {
    run({.presence_penalty = step.presence,
         .frequency_penalty = step.frequency,
         .penalty_range = step.range,
         .penalty_decay = step.decay,
         .order = {"presence_penalty", "frequency_penalty"}});
  }
  void operator()(const Dry& dry) {
    Sampling sampling = {.order = {"dry"}};
    sampling.dry = dry;  // In the braces, it makes GCC 12 warn of an uninitialized member.
    run(sampling);
  }
  void operator()(const step::Temperature& step) {
    greedy = step.temperature == 0;
    run({.temperature = step.temperature, .order = {"temperature"}});
  }
  void operator()(const step::TopK& step) { run({.top_k = step.k, .order = {"top_k"}}); }
  void operator()(const step::TopP& step) {
    const double best = std::ranges::max(logits);
    run({.top_p = step.p, .order = {"top_p"}});
    if (step.keep_crossing) return;
    double crossing = best;
    for (const double logit : logits) crossing = std::isfinite(logit) ? std::min(crossing, logit) : crossing;
    if (crossing < best) std::ranges::replace(logits, crossing, -INFINITY);
  }
  void operator()(const step::MinP& step) { run({.min_p = step.p, .order = {"min_p"}}); }
  void operator()(const step::TypicalP& step) { run({.typical_p = step.p, .order = {"typical_p"}}); }
  void operator()(const Xtc& xtc) { run({.xtc = xtc, .order = {"xtc"}}); }
};

Vector adapt(const Vector& p, const AdaptiveP& adaptive, const Vector& chosen) {
  double weight = 1 / (1.0 - std::min(adaptive.decay, 0.99F));
  double sum = adaptive.target * weight;
  for (const double probability : chosen) {
    sum = probability + adaptive.decay * sum;
    weight = 1 + adaptive.decay * weight;
  }
  const double target = std::clamp(2 * adaptive.target - sum / weight, 0.0, 1.0);
  Vector logits;
  for (const double probability : p) {
    const double x = std::abs(probability - target) / 0.3;
    logits.push_back(probability >= 1e-8 ? 5 - 10 * x * x / (1 + x) : -INFINITY);
  }
  return softmax(logits);
}

}  // namespace

Vector reference_distribution(Vector logits, const Sampling& sampling, const SamplingContext& context) {
  ListedStep listed = {logits, context, sampling.temperature == 0};
  listed.run(sampling);
  for (const SamplingStep& step : sampling.steps.value_or(std::vector<SamplingStep>())) {
    if (!listed.greedy) std::visit(listed, step);
  }
  if (listed.greedy) {
    Vector p(logits.size());
    p[std::ranges::max_element(logits) - logits.begin()] = 1;
    return p;
  }
  return sampling.adaptive_p.target < 1 ? adapt(softmax(logits), sampling.adaptive_p, context.chosen) : softmax(logits);
}

}  // namespace trelliq::test
