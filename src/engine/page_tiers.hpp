#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "engine/prefix_index.hpp"

namespace trelliq {

/// One pool's pages, on the device and on the host. Each is free, or a sequence's own, or a node's in the index. A
/// node's page that no sequence uses ages through three queues, and is used again from any of them:
///
///   idle (on the device)  ->  backed up (on both)  ->  spilled (on the host)  ->  lost
///
/// In each queue, spare pages go before all others, and otherwise the oldest goes first.
class PageTiers {
 public:
  using Node = PrefixIndex::Node;

  struct Sizes {
    int pages = 0;
    int host_pages = 0;
  };

  /// `step_pages` is the most that a step's rows fill. `lost` hears of each page that gives way, once it is gone.
  PageTiers(Pool pool, Sizes sizes, int step_pages, std::function<void(Node)> lost = {});

  [[nodiscard]] const PrefixIndex::Place& place(Node node) const { return node->second.place(pool_); }
  /// The pages that take() can give.
  [[nodiscard]] int available() const { return static_cast<int>(free_.size()) + cached(); }
  int take();
  void free(int page) { free_.push_back(page); }
  /// Takes a page, which holds what `source` does by the next step.
  int copy(int source);
  /// Adds a match's pages to a table, from the first that this lacks. The whole ones are used, and a page that matches
  /// in part is copied.
  void adopt(const PrefixIndex::Match& match, std::vector<int>& table);

  /// Keeps a node's page from giving way.
  void use(Node node);
  /// Gives a node `page`, which has all of its tokens, and uses that. If it has one on the device already, `page` is
  /// freed instead. Returns the one that it has.
  int give(Node node, int page);
  /// Undoes use() or give(). A page stays spare only if all its users have said so.
  void let_go(Node node, bool spare = false);
  /// Makes a node's page, if it has one, the youngest, and not spare.
  void refresh(Node node);
  /// Frees the page of a node that isn't in use, if it has one.
  void forget(Node node);

  /// Adds the copies that a fully planned step needs, and some to make ahead of need.
  void add_copies(Batch& batch);
  /// Loses every page. None may be in use.
  void clear();

  [[nodiscard]] Sizes sizes() const { return sizes_; }
  [[nodiscard]] int used() const { return sizes_.pages - available(); }
  [[nodiscard]] int cached() const { return idle_.size() + backed_up_.size(); }
  [[nodiscard]] int used_on_host() const { return sizes_.host_pages - static_cast<int>(free_on_host_.size()); }
  [[nodiscard]] std::int64_t restored() const { return restored_; }

 private:
  struct Queue {
    std::list<Node> spare;  // Oldest first.
    std::list<Node> others;

    [[nodiscard]] int size() const { return static_cast<int>(spare.size() + others.size()); }
    [[nodiscard]] Node front() const { return spare.empty() ? others.front() : spare.front(); }
  };

  PrefixIndex::Place& edit(Node node) { return node->second.place(pool_); }
  std::list<Node>& list_of(Node node);
  void enqueue(Node node);
  void dequeue(Node node);
  void lose(Node node);
  void drop_host_page(Node node);
  bool back_up_next(std::vector<PageCopy>& copies);
  int restore(Node node);
  int copy_part(Node node);
  int bring(Node node);

  Pool pool_;
  Sizes sizes_;
  int ahead_;      // How many pages are kept free or backed up, so that a step needn't wait for the host.
  int taken_ = 0;  // Since the last step.
  std::int64_t restored_ = 0;
  std::function<void(Node)> lost_;
  std::vector<int> free_;
  std::vector<int> free_on_host_;
  Queue idle_;
  Queue backed_up_;
  Queue spilled_;
  std::vector<PageCopy> copies_;
};

}  // namespace trelliq
