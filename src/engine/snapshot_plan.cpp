#include "engine/snapshot_plan.hpp"

#include <algorithm>
#include <tuple>

#include "engine/landmarks.hpp"

namespace trelliq {

SnapshotPlan::SnapshotPlan(const Job& job, const StatePool::Match& match, std::span<const int> forks,
                           std::span<const TokenId> end_tokens)
    : saved_(match.saved) {
  using enum StatePool::Worth;
  const int end = std::min(job.prompt_tokens(), job.limit());
  const bool replies = job.draws_at(end - 1);
  // A snapshot at the end serves these places too.
  const auto near_end = [end](int index) { return index >= end - kRewindTokens; };
  if (match.tokens >= end) return;

  if (match.tokens - saved_ >= (replies ? kLeastSaved : kCursorInterval) && !(replies && near_end(match.tokens))) {
    at_start_ = true;
    saved_ = match.tokens;
  }

  std::vector<std::tuple<int, StatePool::Worth, int>> wanted;  // With the fewest tokens that each place must spare.
  if (const auto messages = find_messages(job.tokens().first(end), end_tokens)) {
    wanted = {{messages->after_first, kOpening, kLeastSaved}, {messages->before_last, kSpare, kLeastSaved}};
  }
  for (const int fork : forks) wanted.emplace_back(fork, kOpening, kLeastShared);
  wanted.emplace_back(job.media().end(), kSpare, kLeastShared);
  if (job.returns_logits()) wanted.emplace_back(end - kCursorInterval, kSpare, kCursorInterval);
  std::ranges::sort(wanted);

  bool at_end = replies;
  for (const auto& [index, worth, least] : wanted) {
    if (index <= match.tokens || index - (marks_.empty() ? saved_ : marks_.back().index) < least) continue;
    if (near_end(index)) {
      at_end = true;
    } else {
      marks_.push_back({index, worth});
    }
  }
  if (at_end) marks_.push_back({end, replies ? kLatest : kSpare});
}

std::optional<StatePool::Worth> SnapshotPlan::take_due(int computed) {
  const bool marked = computed >= next_mark();
  if (!marked && computed - saved_ < kInterval) return std::nullopt;
  saved_ = computed;
  if (!marked) return StatePool::Worth::kSpare;
  // A span may have had several.
  const auto passed =
      std::ranges::subrange(marks_.begin(), std::ranges::upper_bound(marks_, computed, {}, &Mark::index));
  const StatePool::Worth worth = std::ranges::min(passed, {}, &Mark::worth).worth;
  marks_.erase(passed.begin(), passed.end());
  return worth;
}

}  // namespace trelliq
