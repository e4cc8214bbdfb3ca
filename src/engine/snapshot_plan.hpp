#pragma once

#include <climits>
#include <optional>
#include <span>
#include <vector>

#include "engine/job.hpp"
#include "engine/state_pool.hpp"

namespace trelliq {

/// Where one sequence's state is saved. A mark inside a prompt cuts a step short, which costs a pass over the weights,
/// so there are few:
///
///   system prompt | earlier messages | last message |  reply
///                 ^                  ^              ^
///   shared by other chats         an edit      a regenerate or the next turn
///
/// The end of the reply needs no mark, since it stays in its slot. The last picture has one, for other questions
/// about it.
class SnapshotPlan {
 public:
  /// Sharing fewer tokens than this isn't worth a cut or a wait.
  static constexpr int kLeastShared = 64;
  /// Between marks, state is saved at the first end of a step that is this far from the last save.
  static constexpr int kInterval = 2048;
  /// The same between a cursor's calls, as it is likelier to go back. A long call is also cut this far from its end.
  static constexpr int kCursorInterval = 256;

  struct Mark {
    int index;
    StatePool::Worth worth;
  };

  /// Never saves.
  SnapshotPlan() = default;
  /// For a job that starts at `match`. `forks` are where other sequences part from it, and `end_tokens` end messages.
  SnapshotPlan(const Job& job, const StatePool::Match& match, std::span<const int> forks,
               std::span<const TokenId> end_tokens);

  /// Whether to save the slot that the job starts in, before it goes on.
  [[nodiscard]] bool at_start() const { return at_start_; }
  /// Those not yet saved, rising.
  [[nodiscard]] std::span<const Mark> marks() const { return marks_; }
  [[nodiscard]] int next_mark() const { return marks_.empty() ? INT_MAX : marks_.front().index; }
  /// Whether to save now. It says so once.
  std::optional<StatePool::Worth> take_due(int computed);

 private:
  bool at_start_ = false;
  std::vector<Mark> marks_;
  int saved_ = INT_MAX;
};

}  // namespace trelliq
