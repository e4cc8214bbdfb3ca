#include "engine/sampler.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

#include "engine/media_keys.hpp"

namespace trelliq {
namespace {

/// By this far past the allowed length, DRY's penalty is a ban at any usual base.
constexpr int kDryHorizon = 50;

/// Fills a list with one edit for each token that it is asked for.
class EditList {
 public:
  EditList(std::vector<Edit>& edits, std::vector<int>& places) : edits_(edits), places_(places) { edits.clear(); }
  EditList(const EditList&) = delete;
  EditList& operator=(const EditList&) = delete;
  ~EditList() {
    for (const Edit& edit : edits_) places_[edit.token] = -1;
  }

  float& operator[](TokenId token) {
    if (places_[token] < 0) {
      edits_.push_back({token, 0});
      places_[token] = static_cast<int>(edits_.size()) - 1;
    }
    return edits_[places_[token]].amount;
  }

 private:
  std::vector<Edit>& edits_;
  std::vector<int>& places_;
};

}  // namespace

SamplerTables::SamplerTables(const Vocabulary& tokenizer, int width, std::span<const TokenId> eos_tokens)
    : vocabulary(tokenizer),
      vocab_size(width),
      drawable(tokenizer.pieces.empty() ? width : static_cast<int>(tokenizer.pieces.size())),
      xtc_spared(mask_words(width)),
      places(width, -1) {
  const auto spare = [this](TokenId token) { xtc_spared[token / 32] |= 1U << token % 32; };
  std::ranges::for_each(eos_tokens, spare);
  for (TokenId token = 0; const std::string& piece : tokenizer.pieces) {
    if (piece.empty() || piece.find('\n') != std::string::npos) spare(token);
    ++token;
  }
}

Sampler::Sampler(SamplerSettings settings) : settings_(std::move(settings)) {
  const AdaptiveP& adaptive = settings_.values.adaptive_p;
  if (adapts()) averages_.push_back({adaptive.target / (1 - adaptive.decay), 1 / (1 - adaptive.decay)});
}

bool Sampler::adapts() const { return settings_.values.adaptive_p.target < 1 && settings_.values.temperature != 0; }

void Sampler::weigh_history(std::span<const TokenId> history, SamplerTables& tables) {
  const Sampling& values = settings_.values;
  const std::int64_t range = values.penalty_range.value_or(INT_MAX);
  const std::int64_t reach = range + values.penalty_decay;
  repetition_.clear();
  {
    EditList sums(frequency_, tables.places);
    std::int64_t distance = 0;
    for (std::size_t left = history.size(); left > 0 && distance < reach; --left) {
      const TokenId token = history[left - 1];
      // A picture says no word, so it mustn't push the text before it out of range.
      if (is_media_key(token)) continue;
      ++distance;
      const float weight =
          distance <= range ? 1 : 1 - static_cast<float>(distance - range) / static_cast<float>(values.penalty_decay);
      sums[token] += weight;
      // A token's newest use, which is met first, has its largest weight.
      if (frequency_.size() > repetition_.size()) repetition_.push_back({token, weight});
    }
  }
  presence_ = repetition_;
  for (Edit& edit : presence_) edit.amount *= -values.presence_penalty.value();
  for (Edit& edit : frequency_) edit.amount *= -values.frequency_penalty.value();
}

void Sampler::find_repeats(std::span<const TokenId> history, SamplerTables& tables) {
  const Dry& dry = settings_.values.dry;
  const auto breaks = [&](TokenId token) {
    if (is_media_key(token)) return true;
    const std::string_view piece = tables.vocabulary.piece(token);
    const auto inside = [&](const std::string& breaker) { return piece.find(breaker) != std::string_view::npos; };
    return piece.empty() ? !tables.vocabulary.pieces.empty() : std::ranges::any_of(dry.breakers, inside);
  };
  history = history.last(std::min<std::size_t>(history.size(), dry.range.value_or(INT_MAX)));
  const int size = static_cast<int>(history.size());
  int longest = 0;
  while (longest < std::min(size, dry.allowed_length + kDryHorizon) && !breaks(history[size - 1 - longest])) ++longest;
  {
    EditList lengths(dry_, tables.places);
    for (int next = 1; next < size; ++next) {
      int length = 0;
      while (length < std::min(longest, next) && history[next - 1 - length] == history[size - 1 - length]) ++length;
      if (length < dry.allowed_length || is_media_key(history[next])) continue;
      float& known = lengths[history[next]];
      known = std::max(known, static_cast<float>(length));
    }
  }
  std::erase_if(dry_, [&](const Edit& edit) { return breaks(edit.token); });
  for (Edit& edit : dry_) {
    const float growth = std::pow(dry.base, edit.amount - static_cast<float>(dry.allowed_length));
    edit.amount = -std::min(dry.multiplier * growth, 1e30F);
  }
}

void Sampler::prepare(Draw& draw, std::span<const TokenId> history, SamplerTables& tables) {
  const Sampling& values = settings_.values;
  const bool greedy = values.temperature == 0;
  if (values.repetition_penalty != 1 || values.presence_penalty != 0 || values.frequency_penalty != 0) {
    weigh_history(history, tables);
  }
  if (values.dry.multiplier != 0) find_repeats(history, tables);

  const auto edit = [&](bool on, const std::vector<Edit>& edits, StepKind kind = StepKind::kShift, float value = 0) {
    if (on && !edits.empty())
      draw.steps[draw.step_count++] = {kind, value, static_cast<int>(edits.size()), edits.data()};
  };
  const auto shape = [&](bool on, const DrawStep& step) {
    if (on && !greedy) draw.steps[draw.step_count++] = step;
  };
  for (const SamplerStep step : settings_.order) {
    switch (step) {
      case SamplerStep::kLogitBias:
        edit(true, settings_.biases);
        break;
      case SamplerStep::kBannedTokens:
        edit(true, settings_.bans);
        break;
      case SamplerStep::kRepetitionPenalty:
        edit(values.repetition_penalty != 1, repetition_, StepKind::kRepetition, values.repetition_penalty.value());
        break;
      case SamplerStep::kPresencePenalty:
        edit(values.presence_penalty != 0, presence_);
        break;
      case SamplerStep::kFrequencyPenalty:
        edit(values.frequency_penalty != 0, frequency_);
        break;
      case SamplerStep::kDry:
        edit(true, dry_);
        break;
      case SamplerStep::kTemperature:
        shape(values.temperature != 1, {StepKind::kTemperature, values.temperature.value()});
        break;
      case SamplerStep::kTopK:
        shape(values.top_k > 0 && values.top_k < tables.drawable, {StepKind::kTopK, 0, values.top_k.value()});
        break;
      case SamplerStep::kTopP:
        shape(values.top_p < 1, {StepKind::kTopP, values.top_p.value()});
        break;
      case SamplerStep::kMinP:
        shape(values.min_p > 0, {StepKind::kMinP, values.min_p.value()});
        break;
      case SamplerStep::kTypicalP:
        shape(values.typical_p < 1, {StepKind::kTypical, values.typical_p.value()});
        break;
      case SamplerStep::kXtc:
        shape(values.xtc.probability > 0,
              {StepKind::kXtc, values.xtc.probability, 0, nullptr, values.xtc.threshold, tables.xtc_spared.data()});
        break;
    }
  }

  draw.choice = greedy ? Choice::kBest : Choice::kRandom;
  if (!adapts()) return;
  draw.choice = Choice::kAdaptive;
  draw.target = std::clamp(2 * values.adaptive_p.target - averages_.back().sum / averages_.back().weight, 0.0F, 1.0F);
}

void Sampler::record(const Sample& sample) {
  if (!adapts()) return;
  const float decay = settings_.values.adaptive_p.decay;
  averages_.push_back({sample.probability + decay * averages_.back().sum, 1 + decay * averages_.back().weight});
}

void Sampler::rewind(int length) {
  if (adapts()) averages_.resize(length + 1);
}

}  // namespace trelliq
