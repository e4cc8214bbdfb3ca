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

  /// Why a snapshot is kept, best first. The store holds only a few dozen of a large model's, and each turn of a chat
  /// saves two or three, so by age alone one chat's past would push out every other chat's present.
  enum class Worth : std::uint8_t {
    kShared,      ///< An opening that another prompt has started from.
    kLatest,      ///< The end of a conversation's latest prompt.
    kOpening,     ///< What other prompts may start with. It stays fresh while conversations go on from it, as does:
    kAnchor,      ///< The prompt that a run of tool calls began with, where templates later start rewriting.
    kSpare,       ///< For an edit, a rewind, or a reply that is kept as it was.
    kSuperseded,  ///< An earlier prompt's end.
  };

  StatePool(int slots, int snapshots);

  [[nodiscard]] bool has_free_slot() const { return !free_.empty(); }
  [[nodiscard]] Match find(PrefixIndex::Id root, std::span<const TokenId> tokens) const;
  /// Returns a free slot that holds the match by the next step.
  int take(const Match& match);
  /// Saves a slot before the next step, unless a snapshot has as much.
  void save(int slot, const Content& content, Worth worth);
  /// Saves a free slot as a spare.
  void save(int slot) { save(slot, slots_[slot].content(), Worth::kSpare); }
  /// The content is saved only if the slot is needed for something else.
  void release(int slot, const Content& content);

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
    Worth worth = Worth::kSpare;

    [[nodiscard]] Content content() const { return {root, tokens, folded}; }
    void assign(const Content& content);
    /// How many of a sequence's tokens it spares computing, if that is more than `known`; else 0.
    [[nodiscard]] int reach(PrefixIndex::Id from, std::span<const TokenId> sequence, int known) const;
  };

  void follow(const Content& latest);
  [[nodiscard]] Record* next_snapshot();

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
