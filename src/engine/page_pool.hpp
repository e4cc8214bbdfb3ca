#pragma once

#include <list>
#include <span>
#include <vector>

#include "engine/prefix_index.hpp"
#include "trelliq/engine.hpp"

namespace trelliq {

/// Hands out a cache's pages, and keeps what they hold for as long as it can. A page that no sequence uses ages through
/// three queues, and is used again from any of them:
///
///   idle (on the device)  ->  backed up (on both)  ->  spilled (on the host)  ->  forgotten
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

    /// What its first unshared page follows.
    [[nodiscard]] PrefixIndex::Id parent() const { return shared.empty() ? root : shared.back()->second.id; }
  };

  /// `step_pages` is the most that a step's rows fill.
  PagePool(int pages, int host_pages, int step_pages);

  PrefixIndex::Match find(PrefixIndex::Id root, std::span<const TokenId> tokens) { return index_.find(root, tokens); }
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
  /// Ends a lease whose pages hold `tokens`.
  void release(Lease& lease, std::span<const TokenId> tokens);

  /// Gives a fully planned step the copies that it needs, and some to make ahead of need.
  void add_copies(Batch& batch);
  /// Forgets every prefix. There must be no leases.
  void clear();
  void report(EngineStats& stats) const;

 private:
  using Node = PrefixIndex::Node;

  [[nodiscard]] int available() const;
  std::list<Node>& queue_of(Node node);
  void enqueue(Node node);
  void dequeue(Node node);
  void erase(Node node);
  void use(Node node);
  void drop_host_page(Node node);
  Node index(PrefixIndex::Id parent, std::span<const TokenId> tokens, int page);
  bool back_up_oldest(std::vector<PageCopy>& copies);
  int take_page();
  int restore(Node node);

  int pages_;
  int host_pages_;
  int ahead_;      // How many pages are kept free or backed up, so that a step needn't wait for the host.
  int taken_ = 0;  // Since the last step.
  std::int64_t restored_ = 0;
  PrefixIndex index_;
  std::vector<int> free_;
  std::vector<int> free_on_host_;
  std::list<Node> idle_;  // Oldest first, as are the next two.
  std::list<Node> backed_up_;
  std::list<Node> spilled_;
  std::vector<PageCopy> copies_;
};

}  // namespace trelliq
