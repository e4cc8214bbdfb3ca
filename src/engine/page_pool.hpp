#pragma once

#include <span>
#include <vector>

#include "engine/window_pages.hpp"
#include "trelliq/engine.hpp"

namespace trelliq {

/// Hands out a cache's pages, in both pools, and keeps what they hold for as long as it can.
///
/// A sequence's later pages age first, so a page never outlasts the ones before it. Steps run in order, so a page can
/// be handed on as soon as the steps that use it are planned.
class PagePool {
 public:
  /// A sequence's pages. The first ones are in the index, where others may share them, and are never written again.
  struct Lease {
    PrefixIndex::Id root = 0;
    std::vector<int> pages = {};
    std::vector<PrefixIndex::Node> shared = {};
    WindowPages::Lease window = {};

    /// What its first unshared page follows.
    [[nodiscard]] PrefixIndex::Id parent() const { return shared.empty() ? root : shared.back()->second.id; }
  };

  /// `step_pages` is the most that a step's rows fill.
  PagePool(PageTiers::Sizes sizes, const WindowPages::Options& window, int step_pages);
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;
  ~PagePool() = default;

  /// Only windows().usable() of it can be started from.
  PrefixIndex::Match find(PrefixIndex::Id root, std::span<const TokenId> tokens);
  /// Whether there is room now for a sequence of this length that starts with the match.
  [[nodiscard]] bool can_hold(const PrefixIndex::Match& match, int tokens) const;
  /// Starts an empty lease with a match that there is room for. A page that matches in part is copied.
  void adopt(Lease& lease, const PrefixIndex::Match& match);
  /// Returns false, and does nothing, if there are too few pages.
  bool grow(Lease& lease, int tokens);
  /// Puts the whole pages of `tokens`, which must be final, in the index.
  void share(Lease& lease, std::span<const TokenId> tokens);
  /// Also indexes a copy of the short page that they end in, if there is room.
  void share_all(Lease& lease, std::span<const TokenId> tokens);
  /// Gives up the window's pages that no row from this index on sees.
  void trim(Lease& lease, int index) { windows_.trim(lease.window, lease.shared, index); }
  /// Ends a lease whose pages hold `tokens`.
  void release(Lease& lease, std::span<const TokenId> tokens);

  [[nodiscard]] const WindowPages& windows() const { return windows_; }
  /// Gives a fully planned step the copies that it needs, and some to make ahead of need.
  void add_copies(Batch& batch);
  /// Forgets every prefix. There must be no leases.
  void clear();
  void report(EngineStats& stats) const;

 private:
  using Node = PrefixIndex::Node;

  void erase(Node node);
  Node node_for(const Lease& lease, std::span<const TokenId> tokens);
  void share_next(Lease& lease, Node node);

  PrefixIndex index_;
  PageTiers whole_;
  WindowPages windows_;
};

}  // namespace trelliq
