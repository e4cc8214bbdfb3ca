#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/prefix_index.hpp"
#include "trelliq/engine.hpp"

namespace trelliq {

/// A save moves a whole slot to the host, which isn't worth it to spare fewer tokens than this.
constexpr int kLeastSaved = 16;

/// Hands out slots, and keeps the recurrent state that they hold for as long as it can: in a slot until another
/// sequence needs that, and in snapshots on the host. As with pages, a slot can be handed on as soon as the steps that
/// use it are planned.
class StatePool {
 public:
  /// What a slot holds. A sequence can go on from it after any number of these tokens from `folded` up.
  struct Content {
    PrefixIndex::Id root = 0;
    std::span<const TokenId> tokens = {};
    int folded = 0;
  };

  /// How far into a sequence there is state.
  struct Match {
    int tokens = 0;
    int folded = 0;
    int slot = -1;      ///< A free slot that has it, if any does.
    int snapshot = -1;  ///< The snapshot that goes furthest.
    int saved = 0;      ///< And how far.
  };

  /// Spare snapshots only push others out until they fill half of the store. One that is restored is no longer spare.
  enum class Worth : std::uint8_t { kLikely, kSpare };

  StatePool(int slots, int snapshots);

  [[nodiscard]] bool has_free_slot() const { return !free_.empty(); }
  [[nodiscard]] Match find(PrefixIndex::Id root, std::span<const TokenId> tokens) const;
  /// Returns a free slot that holds the match by the next step.
  int take(const Match& match);
  /// Saves a slot before the next step, unless a snapshot has as much.
  void save(int slot, const Content& content, Worth worth);
  /// Saves a free slot that a sequence is about to go on from.
  void save(int slot, Worth worth) { save(slot, slots_[slot].content(), worth); }
  /// The content is saved, as `worth`, only if the slot is needed for something else.
  void release(int slot, const Content& content, Worth worth);

  void add_copies(Batch& batch);
  /// Forgets all state. No slot may be in use.
  void clear();
  void report(EngineStats& stats) const;

 private:
  struct Record {
    PrefixIndex::Id root = 0;
    std::vector<TokenId> tokens = {};  // Empty if it holds nothing.
    int folded = 0;
    std::int64_t used = 0;
    Worth worth = Worth::kLikely;

    [[nodiscard]] Content content() const { return {root, tokens, folded}; }
    void assign(const Content& content);
    /// How many of a sequence's tokens it spares computing, if that is more than `known`; else 0.
    [[nodiscard]] int reach(PrefixIndex::Id from, std::span<const TokenId> sequence, int known) const;
  };

  [[nodiscard]] Record* next_snapshot(Worth worth);

  std::vector<Record> slots_;
  std::vector<int> free_;  // The latest to be released is last.
  std::vector<Record> snapshots_;
  std::vector<StateCopy> copies_;
  std::int64_t clock_ = 0;
  std::int64_t last_step_ = 0;  // The clock when the last step took its copies.
  std::int64_t saved_ = 0;
  std::int64_t restored_ = 0;
};

}  // namespace trelliq
