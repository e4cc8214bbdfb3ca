#pragma once

// The arithmetic of sampling, once for all backends. A token is drawn by adding Gumbel noise to the logits and taking
// the best. The noise is a hash of the draw and the token, and sums are in fixed point, so a seed gives the same draws
// in any batch and in any order of work.
//
// A backend supplies `Candidates`: the tokens still in the running, with their logits.
//
//   best()                      The highest logit; -infinity if no token is left
//   keep_from(floor)            Drops the logits below it
//   keep_top(k)                 Keeps the k highest and their ties
//   sum(weight)                 Of weight(logit, token), an integer
//   cut(key, weight, needed)    The highest key(logit) such that those at or above it weigh needed(total weight)
//   leader(score)               The best by score(logit, token)
//   rewrite(change)             Sets each logit to change(logit, token); -infinity drops it
//   edit(step, change)          The same with change(logit, amount), for the tokens of the step's edits

#include <cmath>
#include <cstdint>

#include "backends/draw.hpp"
#include "core/math.hpp"

#ifdef __CUDACC__
#define TRELLIQ_BACKEND __device__
#else
#define TRELLIQ_BACKEND
#endif

namespace trelliq {

/// The best score so far. Ties go to the lowest token.
struct Leader {
  float score = -INFINITY;
  TokenId token = kNoToken;

  TRELLIQ_BACKEND void offer(float other_score, TokenId other) {
    if (other_score > score || (other_score == score && other < token)) *this = {other_score, other};
  }
};

/// A temperature of 0 adds no noise.
TRELLIQ_BACKEND inline float draw_score(float logit, float temperature, std::uint64_t noise, TokenId token) {
  if (temperature == 0) return logit;
  // Small values of `uniform` make the winners, and that is where a float is precise.
  const float uniform = (static_cast<float>(mix_bits(noise + token) >> 32) + 0.5F) * 0x1p-32F;
  return logit - temperature * logf(-log1pf(-fminf(uniform, 1 - 0x1p-24F)));
}

/// Runs a Draw's steps and makes its choice. Logits are never divided by the temperature; it is carried beside them.
template <class Candidates>
class SamplerChain {
 public:
  TRELLIQ_BACKEND explicit SamplerChain(Candidates& candidates) : candidates_(candidates) {}

  /// `probability` is set for Choice::kAdaptive.
  TRELLIQ_BACKEND TokenId run(const Draw& draw, float& probability) {
    for (int i = 0; i < draw.step_count && candidates_.best() > -INFINITY; ++i) apply(draw.steps[i]);
    if (candidates_.best() == -INFINITY) return kNoToken;
    if (draw.choice == Choice::kAdaptive) return choose_near(draw.target, draw.noise, probability);
    const float temperature = draw.choice == Choice::kBest ? 0 : temperature_;
    candidates_.keep_from(candidates_.best() - kHopeless * temperature);
    const auto score = [&](float logit, TokenId token) { return draw_score(logit, temperature, draw.noise, token); };
    return candidates_.leader(score).token;
  }

 private:
  /// This far below the best, a token has no mass, and the noise can't make up for it.
  static constexpr float kHopeless = 28;
  static constexpr float kBestMass = 0x1p40F;

  /// A token's probability relative to the best one's.
  struct Mass {
    float best;
    float temperature;

    [[nodiscard]] TRELLIQ_BACKEND float depth(float logit) const { return (best - logit) / temperature; }
    TRELLIQ_BACKEND std::uint64_t operator()(float logit, TokenId /*unused*/ = 0) const {
      return static_cast<std::uint64_t>(expf(-depth(logit)) * kBestMass);
    }
  };

  [[nodiscard]] TRELLIQ_BACKEND Mass mass() const { return {candidates_.best(), temperature_}; }

  /// The logit at which a token has this probability.
  [[nodiscard]] TRELLIQ_BACKEND float logit_for(float probability, float total) const {
    return candidates_.best() + temperature_ * logf(probability * (total / kBestMass));
  }

  static TRELLIQ_BACKEND float finite(float logit) { return fminf(fmaxf(logit, -1e37F), 1e37F); }

  TRELLIQ_BACKEND void apply(const DrawStep& step) {
    switch (step.kind) {
      case StepKind::kShift:
        return candidates_.edit(step, [&](float logit, float amount) {
          return amount == -INFINITY ? amount : finite(logit + amount * temperature_);
        });
      case StepKind::kRepetition:
        return candidates_.edit(step, [&](float logit, float share) {
          return finite((1 - share) * logit + share * finite(logit > 0 ? logit / step.value : logit * step.value));
        });
      case StepKind::kTemperature:
        temperature_ *= step.value;
        return;
      case StepKind::kTopK:
        return candidates_.keep_top(step.count);
      case StepKind::kTopP:
      case StepKind::kTopPWithin:
        return keep_nucleus(step);
      case StepKind::kMinP:
        return candidates_.keep_from(candidates_.best() + temperature_ * logf(step.value));
      case StepKind::kTypical:
        return keep_typical(step.value);
      case StepKind::kXtc:
        return exclude_top_choices(step);
    }
  }

  /// The highest key such that the tokens at or above it hold this share of the probability, and at least one token.
  template <class Key>
  TRELLIQ_BACKEND float cut_mass(float share, const Key& key) {
    candidates_.keep_from(candidates_.best() - kHopeless * temperature_);
    return candidates_.cut(key, mass(), [share](std::uint64_t total) {
      const auto needed = static_cast<std::uint64_t>(static_cast<double>(total) * share);
      return needed > 0 ? needed : 1;
    });
  }

  TRELLIQ_BACKEND void keep_nucleus(const DrawStep& step) {
    const float crossing = cut_mass(step.value, [](float logit) { return logit; });
    const bool keeps_crossing = step.kind == StepKind::kTopP || crossing == candidates_.best();
    candidates_.keep_from(keeps_crossing ? crossing : nextafterf(crossing, INFINITY));
  }

  // A token's surprise is as far from the entropy as its logit is from the mean logit.
  TRELLIQ_BACKEND void keep_typical(float share) {
    const Mass mass_of = mass();
    const std::uint64_t depths = candidates_.sum([&](float logit, TokenId) {
      return static_cast<std::uint64_t>(static_cast<float>(mass_of(logit)) * fminf(mass_of.depth(logit), kHopeless));
    });
    const float mean =
        mass_of.best - temperature_ * (static_cast<float>(depths) / static_cast<float>(candidates_.sum(mass_of)));
    const auto nearness = [mean](float logit) { return -fabsf(logit - mean); };
    const float farthest = cut_mass(share, nearness);
    candidates_.rewrite([&](float logit, TokenId) { return nearness(logit) >= farthest ? logit : -INFINITY; });
  }

  // No coin is tossed: the top choices are scaled to what they would get on average.
  TRELLIQ_BACKEND void exclude_top_choices(const DrawStep& step) {
    const Mass mass_of = mass();
    const std::uint64_t total = candidates_.sum(mass_of);
    const float floor = logit_for(step.threshold, static_cast<float>(total));
    const auto on_top = [&](float logit, TokenId token) { return logit >= floor && !has_token(step.spared, token); };
    const TokenId least =
        candidates_.leader([&](float logit, TokenId token) { return on_top(logit, token) ? -logit : -INFINITY; }).token;
    const auto excluded = [&](float logit, TokenId token) { return token != least && on_top(logit, token); };
    const std::uint64_t lost =
        candidates_.sum([&](float logit, TokenId token) { return excluded(logit, token) ? mass_of(logit) : 0; });
    if (lost == 0) return;
    const float odds = static_cast<float>(lost) / fmaxf(static_cast<float>(total - lost), 1);
    const float shift = temperature_ * logf((1 - step.value) / (1 + step.value * odds));
    candidates_.rewrite([&](float logit, TokenId token) { return excluded(logit, token) ? logit + shift : logit; });
  }

  TRELLIQ_BACKEND TokenId choose_near(float target, std::uint64_t noise, float& probability) {
    constexpr float kLeastProbability = 1e-8F;
    constexpr float kWidth = 0.3F;
    constexpr float kSharpness = 10;
    const Mass mass_of = mass();
    const auto total = static_cast<float>(candidates_.sum(mass_of));
    candidates_.keep_from(logit_for(kLeastProbability, total));
    const auto score = [&](float logit, TokenId token) {
      const float distance = fabsf(static_cast<float>(mass_of(logit)) / total - target) / kWidth;
      return draw_score(-kSharpness * distance * distance / (1 + distance), 1, noise, token);
    };
    const TokenId chosen = candidates_.leader(score).token;
    const auto own = [&](float logit, TokenId token) { return token == chosen ? mass_of(logit) : 0; };
    probability = static_cast<float>(candidates_.sum(own)) / total;
    return chosen;
  }

  Candidates& candidates_;
  float temperature_ = 1;
};

/// Calls report(place, leader) for the `count` highest logits, best first.
template <class Candidates, class Report>
TRELLIQ_BACKEND void list_top(Candidates& candidates, int count, const Report& report) {
  candidates.keep_top(count);
  Leader last = {INFINITY, 0};
  for (int place = 0; place < count; ++place) {
    last = candidates.leader([last](float logit, TokenId token) {
      return logit < last.score || (logit == last.score && token > last.token) ? logit : -INFINITY;
    });
    report(place, last);
  }
}

}  // namespace trelliq
