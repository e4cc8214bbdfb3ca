#pragma once

#include <span>
#include <vector>

#include "engine/page_tiers.hpp"

namespace trelliq {

/// How far back a running sequence can go and still have its window. One that goes further starts again.
constexpr int kWindowRewind = 128;

/// The most pages of a window that a sequence needs, in a step that has this many of its rows.
constexpr int window_pages_for(int window, int rows) {
  return ceil_div(window + kWindowRewind + rows, kPageTokens) + 1;
}

/// The pages of layers with a sliding window. A sequence holds only those that its next rows can see. The others stay
/// with their nodes in the index until the room is needed, and a prefix is of use only if its last window is there.
///
/// So a long prompt leaves many pages that only an edit in its middle could use. They are spare, and give way before
/// the windows that end at a sequence's landmarks.
class WindowPages {
 public:
  using Node = PrefixIndex::Node;

  struct Options {
    int window = 0;  ///< The largest of any layer's; 0 if none has one, and then all of this does nothing.
    PageTiers::Sizes sizes = {};
    int least_rows = kPageTokens;  ///< A sequence starts only if there is room for steps of this many.
  };

  /// Tokens from `first` up to `last`, at any of which another prompt is likely to part from this one.
  struct Landmark {
    int first;
    int last;
  };

  /// A sequence's. The methods' `shared` are the nodes of its first pages.
  struct Lease {
    std::vector<int> pages = {};  ///< Its table. Those before `first` are given up, and mean nothing.
    int first = 0;
    std::vector<Landmark> landmarks = {};
  };

  WindowPages(const Options& options, int step_pages);

  /// The longest part of a match whose last window is here.
  [[nodiscard]] int usable(const PrefixIndex::Match& match) const;
  /// Whether there is room now to go on from a usable match, up to this length.
  [[nodiscard]] bool can_hold(const PrefixIndex::Match& match, int tokens) const;
  void adopt(Lease& lease, const PrefixIndex::Match& match);
  /// The most tokens that the lease could grow to now.
  [[nodiscard]] int reach(const Lease& lease) const;
  void grow(Lease& lease, int tokens);
  /// Whether it has all that a row at this index sees.
  [[nodiscard]] bool serves(const Lease& lease, int index) const { return first_page(index) >= lease.first; }
  /// Gives up the pages that no row from this index on sees.
  void trim(Lease& lease, std::span<const Node> shared, int index);

  /// Gives one of the lease's own pages to a node that has the same tokens.
  void share(Lease& lease, int page, Node node);
  /// Gives a new node a copy instead, if there is room.
  void share_copy(const Lease& lease, int page, Node node);
  void release(Lease& lease, std::span<const Node> shared);

  PageTiers& tiers() { return tiers_; }
  [[nodiscard]] const PageTiers& tiers() const { return tiers_; }

 private:
  /// The first that a row at this index sees.
  [[nodiscard]] int first_page(int index) const;
  [[nodiscard]] bool is_spare(const Lease& lease, int page) const;

  int window_;
  int least_rows_;
  PageTiers tiers_;
};

}  // namespace trelliq
