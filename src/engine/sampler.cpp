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
/// Adaptive-p starts as if it had always hit its target. With a decay of 1, that past would outweigh all to come.
constexpr float kSlowestStart = 0.99F;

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

void find_repeats(const Dry& dry, std::span<const TokenId> history, SamplerTables& tables, std::vector<Edit>& edits) {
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
    EditList lengths(edits, tables.places);
    for (int next = 1; next < size; ++next) {
      int length = 0;
      while (length < std::min(longest, next) && history[next - 1 - length] == history[size - 1 - length]) ++length;
      if (length < dry.allowed_length || is_media_key(history[next])) continue;
      float& known = lengths[history[next]];
      known = std::max(known, static_cast<float>(length));
    }
  }
  std::erase_if(edits, [&](const Edit& edit) { return breaks(edit.token); });
  for (Edit& edit : edits) {
    const float growth = std::pow(dry.base, edit.amount - static_cast<float>(dry.allowed_length));
    edit.amount = -std::min(dry.multiplier * growth, 1e30F);
  }
}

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

/// Adds steps to one draw.
class Sampler::StepWriter {
 public:
  StepWriter(Sampler& sampler, Draw& draw, std::span<const TokenId> history, SamplerTables& shared)
      : largest_(sampler.largest_), sums_(sampler.sums_), draw_(draw), history_(history), shared_(shared) {}

  void write(const step::LogitBias& step, Table& table) {
    if (table.edits.empty()) {
      for (const auto [token, bias] : step.biases) table.edits.push_back({token, bias});
    }
    add_edits(table);
  }
  void write(const step::RepetitionPenalty& step, Table& table) {
    weigh_history(step.range, step.decay);
    table.edits = largest_;
    add_edits(table, StepKind::kRepetition, step.penalty);
  }
  void write(const step::CountPenalty& step, Table& table) {
    weigh_history(step.range, step.decay);
    table.edits = largest_;
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      table.edits[i].amount = -(step.presence * largest_[i].amount + step.frequency * sums_[i].amount);
    }
    add_edits(table);
  }
  void write(const Dry& dry, Table& table) {
    find_repeats(dry, history_, shared_, table.edits);
    add_edits(table);
  }
  void write(const step::Temperature& step, Table& /*unused*/) { add({StepKind::kTemperature, step.temperature}); }
  void write(const step::TopK& step, Table& /*unused*/) {
    if (step.k < shared_.drawable) add({StepKind::kTopK, 0, step.k});
  }
  void write(const step::TopP& step, Table& /*unused*/) {
    add({step.keep_crossing ? StepKind::kTopP : StepKind::kTopPWithin, step.p});
  }
  void write(const step::MinP& step, Table& /*unused*/) { add({StepKind::kMinP, step.p}); }
  void write(const step::TypicalP& step, Table& /*unused*/) { add({StepKind::kTypical, step.p}); }
  void write(const Xtc& xtc, Table& table) {
    if (xtc.spared && table.spared.empty()) {
      table.spared.resize(mask_words(shared_.vocab_size));
      for (const TokenId token : *xtc.spared) table.spared[token / 32] |= 1U << token % 32;
    }
    const std::vector<std::uint32_t>& spared = xtc.spared ? table.spared : shared_.xtc_spared;
    add({StepKind::kXtc, xtc.probability, 0, nullptr, xtc.threshold, spared.data()});
  }

 private:
  void add(const DrawStep& step) { draw_.steps[draw_.step_count++] = step; }

  void add_edits(const Table& table, StepKind kind = StepKind::kShift, float value = 0) {
    if (!table.edits.empty()) add({kind, value, static_cast<int>(table.edits.size()), table.edits.data()});
  }

  /// Penalties usually have the same window, which is then read once.
  void weigh_history(std::optional<int> wanted_range, int decay) {
    const std::int64_t range = wanted_range.value_or(INT_MAX);
    const std::pair window(range, decay);
    if (std::exchange(weighed_, window) == window) return;
    largest_.clear();
    EditList sums(sums_, shared_.places);
    std::int64_t distance = 0;
    for (std::size_t left = history_.size(); left > 0 && distance < range + decay; --left) {
      const TokenId token = history_[left - 1];
      // A picture says no word, so it mustn't push the text before it out of range.
      if (is_media_key(token)) continue;
      ++distance;
      const float weight = distance <= range ? 1 : 1 - static_cast<float>(distance - range) / static_cast<float>(decay);
      sums[token] += weight;
      // A token's newest use, which is met first, has its largest weight.
      if (sums_.size() > largest_.size()) largest_.push_back({token, weight});
    }
  }

  std::vector<Edit>& largest_;
  std::vector<Edit>& sums_;
  Draw& draw_;
  std::span<const TokenId> history_;
  SamplerTables& shared_;
  std::pair<std::int64_t, int> weighed_ = {-1, 0};
};

Sampler::Sampler(SamplerSettings settings) : settings_(std::move(settings)), tables_(settings_.steps.size()) {
  const AdaptiveP& adaptive = settings_.adaptive_p;
  const float forgetting = 1 - std::min(adaptive.decay, kSlowestStart);
  if (adapts()) averages_.push_back({adaptive.target / forgetting, 1 / forgetting});
}

bool Sampler::adapts() const { return settings_.adaptive_p.target < 1 && !settings_.greedy; }

void Sampler::prepare(Draw& draw, std::span<const TokenId> history, SamplerTables& tables) {
  StepWriter writer(*this, draw, history, tables);
  for (std::size_t i = 0; i < tables_.size(); ++i) {
    std::visit([&](const auto& step) { writer.write(step, tables_[i]); }, settings_.steps[i]);
  }

  draw.choice = settings_.greedy ? Choice::kBest : Choice::kRandom;
  if (!adapts()) return;
  draw.choice = Choice::kAdaptive;
  const float mean = averages_.back().sum / averages_.back().weight;
  draw.target = std::clamp(2 * settings_.adaptive_p.target - mean, 0.0F, 1.0F);
}

void Sampler::record(const Sample& sample) {
  if (!adapts()) return;
  const float decay = settings_.adaptive_p.decay;
  averages_.push_back({sample.probability + decay * averages_.back().sum, 1 + decay * averages_.back().weight});
}

void Sampler::rewind(int length) {
  if (adapts()) averages_.resize(length + 1);
}

}  // namespace trelliq
