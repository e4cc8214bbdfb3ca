#include "engine/state_pool.hpp"

#include <algorithm>
#include <numeric>

namespace trelliq {
namespace {

/// How fast a snapshot ages. Any is forgotten in the end, so chats that are over make way for the others' spares.
std::int64_t ageing(StatePool::Worth worth) {
  using enum StatePool::Worth;
  return worth <= kLatest ? 1 : worth < kSuperseded ? 32 : 1024;
}

}  // namespace

void StatePool::Record::assign(const Content& content) {
  root = content.root;
  folded = content.folded;
  tokens.assign(content.tokens.begin(), content.tokens.end());
}

int StatePool::Record::reach(PrefixIndex::Id from, std::span<const TokenId> sequence, int known) const {
  const auto most = static_cast<int>(std::min(tokens.size(), sequence.size()));
  if (from != root || most <= known || most < folded) return 0;
  // Sequences often differ only late, so the last folded token goes first.
  if (folded > 0 && tokens[folded - 1] != sequence[folded - 1]) return 0;
  if (!std::equal(tokens.begin(), tokens.begin() + folded, sequence.begin())) return 0;
  int common = folded;
  while (common < most && tokens[common] == sequence[common]) ++common;
  return common > known ? common : 0;
}

StatePool::StatePool(int slots, int snapshots) : slots_(slots), free_(slots), snapshots_(snapshots) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

StatePool::Match StatePool::find(PrefixIndex::Id root, std::span<const TokenId> tokens) const {
  Match match;
  for (int number = 0; number < std::ssize(snapshots_); ++number) {
    const Record& snapshot = snapshots_[number];
    if (const int reach = snapshot.reach(root, tokens, match.saved); reach > 0) {
      match = {.tokens = reach, .folded = snapshot.folded, .snapshot = number, .saved = reach};
    }
  }
  for (const int slot : free_) {
    // A slot needs no copy, so it wins a tie.
    if (const int reach = slots_[slot].reach(root, tokens, match.tokens - 1); reach > 0) {
      match = {reach, slots_[slot].folded, slot, match.snapshot, match.saved};
    }
  }
  return match;
}

int StatePool::take(const Match& match) {
  if (match.snapshot >= 0) snapshots_[match.snapshot].used = ++clock_;
  int slot = match.slot;
  if (slot < 0) {
    const auto empty = std::find_if(free_.rbegin(), free_.rend(), [&](int one) { return slots_[one].tokens.empty(); });
    slot = empty == free_.rend() ? free_.front() : *empty;
    const Record& old = slots_[slot];
    if (std::ssize(old.tokens) >= kLeastSaved &&
        std::ssize(old.tokens) - find(old.root, old.tokens).saved >= kLeastSaved) {
      save(slot);
    }
    if (match.snapshot >= 0) {
      Worth& worth = snapshots_[match.snapshot].worth;
      worth = worth == Worth::kOpening ? Worth::kShared : std::min(worth, Worth::kSpare);
      copies_.push_back({StateCopy::Route::kRestore, slot, match.snapshot});
      ++restored_;
    }
  }
  std::erase(free_, slot);
  return slot;
}

/// Judges again the snapshots that a conversation has passed on its way to its latest prompt.
void StatePool::follow(const Content& latest) {
  bool anchored = false;
  Record* previous = nullptr;
  for (Record& snapshot : snapshots_) {
    if (snapshot.worth >= Worth::kSpare || snapshot.tokens.size() >= latest.tokens.size()) continue;
    const int reach = snapshot.reach(latest.root, latest.tokens, 0);
    if (reach == 0) continue;
    const bool rewritten = reach < std::ssize(snapshot.tokens);
    if (rewritten || snapshot.worth == Worth::kLatest) {
      snapshot.worth = Worth::kSuperseded;
      if (!rewritten) previous = &snapshot;
    } else {
      anchored = anchored || snapshot.worth == Worth::kAnchor;
      snapshot.used = ++clock_;
    }
  }
  if (previous == nullptr || anchored) return;
  previous->worth = Worth::kAnchor;
  previous->used = ++clock_;
}

/// Null if the next step already needs all that could give way.
StatePool::Record* StatePool::next_snapshot() {
  const auto empty = std::ranges::find_if(snapshots_, [](const Record& one) { return one.tokens.empty(); });
  if (empty != snapshots_.end()) return &*empty;
  const auto age = [this](const Record& one) { return (clock_ - one.used + 1) * ageing(one.worth); };
  Record* oldest = nullptr;
  for (Record& snapshot : snapshots_) {
    if (snapshot.used <= last_step_ && (oldest == nullptr || age(snapshot) > age(*oldest))) oldest = &snapshot;
  }
  return oldest;
}

void StatePool::save(int slot, const Content& content, Worth worth) {
  const auto size = static_cast<int>(content.tokens.size());
  if (size == 0 || size < content.folded) return;
  if (worth == Worth::kLatest) follow(content);
  for (Record& snapshot : snapshots_) {
    if (snapshot.folded > content.folded || snapshot.reach(content.root, content.tokens, size - 1) == 0) continue;
    snapshot.used = ++clock_;
    snapshot.worth = std::min(snapshot.worth, worth);
    return;
  }
  Record* snapshot = next_snapshot();
  if (snapshot == nullptr) return;
  snapshot->assign(content);
  snapshot->used = ++clock_;
  snapshot->worth = worth;
  copies_.push_back({StateCopy::Route::kSave, slot, static_cast<int>(snapshot - snapshots_.data())});
  ++saved_;
}

void StatePool::release(int slot, const Content& content) {
  slots_[slot].assign(std::ssize(content.tokens) < content.folded ? Content() : content);
  free_.push_back(slot);
}

void StatePool::add_copies(Batch& batch) {
  batch.state_copies.swap(copies_);
  copies_.clear();
  last_step_ = clock_;
}

void StatePool::clear() {
  std::ranges::fill(slots_, Record());
  std::ranges::fill(snapshots_, Record());
  copies_.clear();
}

void StatePool::report(EngineStats& stats) const {
  stats.max_sequences = static_cast<int>(slots_.size());
  stats.snapshots = static_cast<int>(snapshots_.size());
  stats.used_snapshots =
      static_cast<int>(std::ranges::count_if(snapshots_, [](const Record& one) { return !one.tokens.empty(); }));
  stats.saved_snapshots = saved_;
  stats.restored_snapshots = restored_;
}

}  // namespace trelliq
