#include "engine/page_pool.hpp"

#include <algorithm>

#include "core/math.hpp"

namespace trelliq {

PagePool::PagePool(PageTiers::Sizes sizes, const WindowPages::Options& window, int step_pages)
    : whole_(Pool::kWhole, sizes, step_pages, [this](Node node) { erase(node); }), windows_(window, step_pages) {}

void PagePool::erase(Node node) {
  whole_.forget(node);
  windows_.tiers().forget(node);
  index_.erase(node);
}

PrefixIndex::Match PagePool::find(PrefixIndex::Id root, std::span<const TokenId> tokens) {
  PrefixIndex::Match match = index_.find(root, tokens);
  if (windows_.tiers().sizes().pages > 0) index_.prefer_window(match);
  return match;
}

bool PagePool::can_hold(const PrefixIndex::Match& match, int tokens) const {
  const auto in_use = std::ranges::count_if(match.whole, [](Node node) { return node->second.whole.users > 0; });
  return ceil_div(tokens, kPageTokens) - in_use <= whole_.available() && windows_.can_hold(match, tokens);
}

void PagePool::adopt(Lease& lease, const PrefixIndex::Match& match) {
  lease.shared = match.whole;
  // The window goes first, since taking a whole page may erase the node that matches in part.
  windows_.adopt(lease.window, match);
  whole_.adopt(match, lease.pages);
}

bool PagePool::grow(Lease& lease, int tokens) {
  const int needed = ceil_div(tokens, kPageTokens);
  if (needed > std::ssize(lease.pages) + whole_.available() || tokens > windows_.reach(lease.window)) return false;
  while (std::ssize(lease.pages) < needed) lease.pages.push_back(whole_.take());
  windows_.grow(lease.window, tokens);
  return true;
}

/// The node that begins with the tokens of the lease's first unshared page. If there is none, it adds one with no
/// pages.
PagePool::Node PagePool::node_for(const Lease& lease, std::span<const TokenId> tokens) {
  const auto node = index_.find_or_add({lease.parent(), tokens.subspan(lease.shared.size() * kPageTokens)});
  if (node->second.whole.exists()) return node;
  if (const auto covered = index_.covered_by(node); covered != node) erase(covered);
  return node;
}

/// Gives the lease's first unshared page to a node that has the same tokens.
void PagePool::share_next(Lease& lease, Node node) {
  const auto next = static_cast<int>(lease.shared.size());
  lease.pages[next] = whole_.give(node, lease.pages[next]);
  windows_.share(lease.window, next, node);
  lease.shared.push_back(node);
}

void PagePool::share(Lease& lease, std::span<const TokenId> tokens) {
  while (lease.shared.size() < tokens.size() / kPageTokens) share_next(lease, node_for(lease, tokens));
}

void PagePool::share_all(Lease& lease, std::span<const TokenId> tokens) {
  share(lease, tokens);
  if (whole_.available() == 0 || find(lease.root, tokens).tokens == std::ssize(tokens)) return;
  const auto last = static_cast<int>(lease.shared.size());
  const int copy = whole_.copy(lease.pages[last]);
  const auto node = node_for(lease, tokens);
  whole_.give(node, copy);
  whole_.let_go(node);
  windows_.share_copy(lease.window, last, node);
}

void PagePool::release(Lease& lease, std::span<const TokenId> tokens) {
  share(lease, tokens);
  if (const auto rest = std::ssize(tokens) - std::ssize(lease.shared) * kPageTokens; rest > 0) {
    if (const auto node = node_for(lease, tokens); node->first.size() == rest) {
      share_next(lease, node);
    } else {
      // A longer page has these tokens already.
      whole_.refresh(node);
      windows_.tiers().refresh(node);
    }
  }
  windows_.release(lease.window, lease.shared);
  for (; lease.pages.size() > lease.shared.size(); lease.pages.pop_back()) whole_.free(lease.pages.back());
  for (; !lease.shared.empty(); lease.shared.pop_back()) whole_.let_go(lease.shared.back());
  lease.pages.clear();
}

void PagePool::add_copies(Batch& batch) {
  batch.copies.clear();
  // In this order, since backing up a whole page may erase a node, and free its window's place on the host.
  whole_.add_copies(batch);
  windows_.tiers().add_copies(batch);
}

void PagePool::clear() {
  whole_.clear();
  windows_.tiers().clear();
}

void PagePool::report(EngineStats& stats) const {
  const PageTiers& window = windows_.tiers();
  stats.pages = whole_.sizes().pages;
  stats.used_pages = whole_.used();
  stats.cached_pages = whole_.cached();
  stats.host_pages = whole_.sizes().host_pages;
  stats.used_host_pages = whole_.used_on_host();
  stats.window_pages = window.sizes().pages;
  stats.used_window_pages = window.used();
  stats.cached_window_pages = window.cached();
  stats.host_window_pages = window.sizes().host_pages;
  stats.used_host_window_pages = window.used_on_host();
  stats.restored_pages = whole_.restored() + window.restored();
}

}  // namespace trelliq
