#include "backends/cpu/sampler.hpp"

#include <algorithm>
#include <cmath>

#include "backends/sampling.hpp"

namespace trelliq::cpu {
namespace {

/// A list in the order of the tokens, which shrinks as they drop out.
class Candidates {
 public:
  Candidates(std::span<const float> logits, const std::uint32_t* allowed, float* scratch)
      : entries_(reinterpret_cast<Entry*>(scratch), logits.size()), ranked_(entries_.data() + logits.size()) {
    for (TokenId token = 0; token < std::ssize(logits); ++token) {
      entries_[token] = {allowed == nullptr || has_token(allowed, token) ? logits[token] : -INFINITY, token};
    }
    keep_from(-INFINITY);
  }

  [[nodiscard]] float best() const { return best_; }

  void keep_from(float floor) {
    rewrite([floor](float logit, TokenId) { return logit >= floor ? logit : -INFINITY; });
  }

  void keep_top(int count) {
    if (count >= std::ssize(entries_)) return;
    const auto higher = [](const Entry& a, const Entry& b) { return a.logit > b.logit; };
    std::partial_sort_copy(entries_.begin(), entries_.end(), ranked_, ranked_ + count, higher);
    keep_from(ranked_[count - 1].logit);
  }

  template <class Weight>
  [[nodiscard]] std::uint64_t sum(const Weight& weight) const {
    std::uint64_t total = 0;
    for (const Entry& entry : entries_) total += weight(entry.logit, entry.token);
    return total;
  }

  template <class Key, class Weight, class Needed>
  [[nodiscard]] float cut(const Key& key, const Weight& weight, const Needed& needed) const {
    // A heap, since a few tokens usually hold the weight.
    Entry* end = std::ranges::copy(entries_, ranked_).out;
    const auto lower = [&](const Entry& a, const Entry& b) { return key(a.logit) < key(b.logit); };
    std::make_heap(ranked_, end, lower);
    for (std::uint64_t left = needed(sum(weight));; std::pop_heap(ranked_, end--, lower)) {
      const std::uint64_t own = weight(ranked_->logit);
      if (own >= left || end == ranked_ + 1) return key(ranked_->logit);
      left -= own;
    }
  }

  template <class Score>
  [[nodiscard]] Leader leader(const Score& score) const {
    Leader leader;
    for (const Entry& entry : entries_) leader.offer(score(entry.logit, entry.token), entry.token);
    return leader;
  }

  template <class Change>
  void rewrite(const Change& change) {
    std::size_t kept = 0;
    float best = -INFINITY;
    for (const Entry entry : entries_) {
      const float logit = change(entry.logit, entry.token);
      entries_[kept] = {logit, entry.token};
      kept += logit > -INFINITY ? 1 : 0;
      best = std::max(best, logit);
    }
    entries_ = entries_.first(kept);
    best_ = best;
  }

  template <class Change>
  void edit(const DrawStep& step, const Change& change) {
    for (const Edit& edit : std::span(step.edits, step.count)) {
      const auto entry = std::ranges::lower_bound(entries_, edit.token, {}, &Entry::token);
      if (entry != entries_.end() && entry->token == edit.token) entry->logit = change(entry->logit, edit.amount);
    }
    keep_from(-INFINITY);
  }

 private:
  struct Entry {
    float logit;
    TokenId token;
  };
  static_assert(2 * sizeof(Entry) == kDrawScratch * sizeof(float));

  std::span<Entry> entries_;
  Entry* ranked_;
  float best_ = -INFINITY;
};

}  // namespace

void draw(std::span<const float> logits, const Draw& draw, float* scratch, Sample& sample) {
  const float best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  if (!std::isfinite(total)) {
    sample.logprob = NAN;
    return;
  }
  const auto logprob = [best, log_total = static_cast<float>(std::log(total))](float logit) {
    return logit - best - log_total;
  };

  if (draw.top_count > 0) {
    Candidates all(logits, nullptr, scratch);
    list_top(all, draw.top_count, [&](int place, Leader top) { sample.top[place] = {top.token, logprob(top.score)}; });
  }
  sample.token = draw.given;
  if (draw.choice != Choice::kGiven) {
    Candidates candidates(logits, draw.allowed, scratch);
    sample.token = SamplerChain(candidates).run(draw, sample.probability);
  }
  const bool drawable = sample.token >= 0 && sample.token < std::ssize(logits);
  sample.logprob = drawable ? logprob(logits[sample.token]) : -INFINITY;
}

}  // namespace trelliq::cpu
