#include "engine/page_pool.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/math.hpp"

namespace trelliq {
namespace {

constexpr int kNowhere = PrefixIndex::kNowhere;

template <typename T>
T pop(std::vector<T>& stack) {
  const T top = stack.back();
  stack.pop_back();
  return top;
}

}  // namespace

PagePool::PagePool(int pages, int host_pages, int step_pages)
    : pages_(pages),
      host_pages_(host_pages),
      // A backed-up page takes room in both tiers, so they are few beside either.
      ahead_(std::min({2 * step_pages, pages / 4, host_pages / 4})),
      free_(pages),
      free_on_host_(host_pages) {
  // Low pages go first and come back first, so memory that is committed as it is touched stays small.
  std::iota(free_.rbegin(), free_.rend(), 0);
  std::iota(free_on_host_.rbegin(), free_on_host_.rend(), 0);
}

int PagePool::available() const { return static_cast<int>(free_.size() + backed_up_.size() + idle_.size()); }

std::list<PagePool::Node>& PagePool::queue_of(Node node) {
  if (node->second.page == kNowhere) return spilled_;
  return node->second.host_page == kNowhere ? idle_ : backed_up_;
}

void PagePool::enqueue(Node node) { node->second.place = queue_of(node).insert(queue_of(node).end(), node); }

void PagePool::dequeue(Node node) { queue_of(node).erase(node->second.place); }

void PagePool::erase(Node node) {
  dequeue(node);
  if (node->second.page != kNowhere) free_.push_back(node->second.page);
  drop_host_page(node);
  index_.erase(node);
}

void PagePool::use(Node node) {
  if (node->second.users++ == 0) dequeue(node);
}

void PagePool::drop_host_page(Node node) {
  if (node->second.host_page != kNowhere) free_on_host_.push_back(std::exchange(node->second.host_page, kNowhere));
}

bool PagePool::back_up_oldest(std::vector<PageCopy>& copies) {
  if (free_on_host_.empty() && !spilled_.empty()) erase(spilled_.front());
  if (free_on_host_.empty()) return false;
  const auto node = idle_.front();
  dequeue(node);
  node->second.host_page = pop(free_on_host_);
  copies.push_back({PageCopy::Route::kToHost, node->second.page, node->second.host_page});
  enqueue(node);
  return true;
}

int PagePool::take_page() {
  ++taken_;
  if (free_.empty() && backed_up_.empty() && !back_up_oldest(copies_)) erase(idle_.front());
  if (!free_.empty()) return pop(free_);
  const auto node = backed_up_.front();
  dequeue(node);
  const int page = std::exchange(node->second.page, kNowhere);
  enqueue(node);
  return page;
}

/// The node must be in no queue, or making room could take its page on the host.
int PagePool::restore(Node node) {
  const int page = take_page();
  copies_.push_back({PageCopy::Route::kFromHost, node->second.host_page, page});
  ++restored_;
  return page;
}

bool PagePool::can_hold(const PrefixIndex::Match& match, int tokens) const {
  const auto in_use = std::ranges::count_if(match.whole, [](Node node) { return node->second.users > 0; });
  return ceil_div(tokens, kPageTokens) - in_use <= available();
}

void PagePool::adopt(Lease& lease, const PrefixIndex::Match& match) {
  lease.shared = match.whole;
  for (const auto node : lease.shared) use(node);
  // The part goes first, while nothing can have pushed it out.
  int part = kNowhere;
  if (match.tokens % kPageTokens != 0) {
    if (const int source = match.partial->second.page; source != kNowhere) {
      part = take_page();
      if (part != source) copies_.push_back({PageCopy::Route::kOnDevice, source, part});
    } else {
      dequeue(match.partial);
      part = restore(match.partial);
      enqueue(match.partial);
    }
  }
  for (const auto node : lease.shared) {
    if (node->second.page == kNowhere) node->second.page = restore(node);
    drop_host_page(node);
    lease.pages.push_back(node->second.page);
  }
  if (part != kNowhere) lease.pages.push_back(part);
}

bool PagePool::grow(Lease& lease, int tokens) {
  const int needed = ceil_div(tokens, kPageTokens);
  if (needed > std::ssize(lease.pages) + available()) return false;
  while (std::ssize(lease.pages) < needed) lease.pages.push_back(take_page());
  return true;
}

/// Gives `page` to the index, and returns the node that has its tokens, with one more user. If one was on the device
/// already, `page` is freed.
PagePool::Node PagePool::index(PrefixIndex::Id parent, std::span<const TokenId> tokens, int page) {
  const PrefixIndex::Key key(parent, tokens);
  const auto node = index_.find_or_add(key);
  PrefixIndex::Entry& entry = node->second;
  if (entry.page == kNowhere && entry.host_page == kNowhere) {
    entry.page = page;
    entry.users = 1;
    if (const auto covered = index_.covered_by(node); covered != node) erase(covered);
    return node;
  }
  use(node);
  if (entry.page == kNowhere && node->first == key) {
    entry.page = page;
  } else {
    free_.push_back(page);
  }
  if (entry.page != kNowhere) drop_host_page(node);
  return node;
}

void PagePool::share(Lease& lease, std::span<const TokenId> tokens) {
  for (std::size_t next = lease.shared.size(); next < tokens.size() / kPageTokens; ++next) {
    lease.shared.push_back(index(lease.parent(), tokens.subspan(next * kPageTokens), lease.pages[next]));
    lease.pages[next] = lease.shared.back()->second.page;
  }
}

void PagePool::share_all(Lease& lease, std::span<const TokenId> tokens) {
  share(lease, tokens);
  if (available() == 0 || find(lease.root, tokens).tokens == std::ssize(tokens)) return;
  const std::size_t last = lease.shared.size();
  const int copy = take_page();
  copies_.push_back({PageCopy::Route::kOnDevice, lease.pages[last], copy});
  const auto node = index(lease.parent(), tokens.subspan(last * kPageTokens), copy);
  if (--node->second.users == 0) enqueue(node);
}

void PagePool::release(Lease& lease, std::span<const TokenId> tokens) {
  share(lease, tokens);
  if (const std::size_t next = lease.shared.size(); tokens.size() > next * kPageTokens) {
    lease.shared.push_back(index(lease.parent(), tokens.subspan(next * kPageTokens), lease.pages[next]));
  }
  while (lease.pages.size() > lease.shared.size()) free_.push_back(pop(lease.pages));
  while (!lease.shared.empty()) {
    const auto node = pop(lease.shared);
    if (--node->second.users == 0) enqueue(node);
  }
  lease.pages.clear();
}

void PagePool::add_copies(Batch& batch) {
  // No more than the step itself took, so that they are done before it is.
  for (int left = std::exchange(taken_, 0) + 1; left > 0 && !idle_.empty(); --left) {
    if (std::ssize(free_) + std::ssize(backed_up_) >= ahead_ || !back_up_oldest(batch.backups)) break;
  }
  batch.copies.swap(copies_);
  copies_.clear();
}

void PagePool::clear() {
  for (std::list<Node>* queue : {&idle_, &backed_up_, &spilled_}) {
    while (!queue->empty()) erase(queue->front());
  }
  copies_.clear();
}

void PagePool::report(EngineStats& stats) const {
  stats.pages = pages_;
  stats.used_pages = pages_ - available();
  stats.cached_pages = static_cast<int>(backed_up_.size() + idle_.size());
  stats.host_pages = host_pages_;
  stats.used_host_pages = host_pages_ - static_cast<int>(free_on_host_.size());
  stats.restored_pages = restored_;
}

}  // namespace trelliq
