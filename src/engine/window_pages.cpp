#include "engine/window_pages.hpp"

#include <algorithm>
#include <climits>

namespace trelliq {

WindowPages::WindowPages(const Options& options, int step_pages)
    : window_(options.window), least_rows_(options.least_rows), tiers_(Pool::kWindow, options.sizes, step_pages) {}

int WindowPages::first_page(int index) const {
  return AttentionShape{.window = window_}.first_visible(index) / kPageTokens;
}

bool WindowPages::is_spare(const Lease& lease, int page) const {
  return std::ranges::none_of(lease.landmarks, [&](const Landmark& landmark) {
    return page >= first_page(landmark.first) && page * kPageTokens < landmark.last;
  });
}

int WindowPages::usable(const PrefixIndex::Match& match) const {
  if (window_ == 0) return match.tokens;
  int end = match.tokens;
  for (int page = ceil_div(end, kPageTokens) - 1; page >= first_page(end); --page) {
    if (!tiers_.place(page < std::ssize(match.whole) ? match.whole[page] : match.partial).exists()) {
      end = page * kPageTokens;
    }
  }
  return end;
}

bool WindowPages::can_hold(const PrefixIndex::Match& match, int tokens) const {
  if (window_ == 0) return true;
  const int first = first_page(match.tokens);
  const int own = ceil_div(tokens, kPageTokens) - first;
  const auto in_use = std::ranges::count_if(std::span(match.whole).subspan(first),
                                            [this](Node node) { return tiers_.place(node).users > 0; });
  return std::min(own, window_pages_for(window_, least_rows_)) - in_use <= tiers_.available();
}

void WindowPages::adopt(Lease& lease, const PrefixIndex::Match& match) {
  if (window_ == 0) return;
  lease.first = first_page(match.tokens);
  lease.pages.assign(lease.first, 0);
  tiers_.adopt(match, lease.pages);
}

int WindowPages::reach(const Lease& lease) const {
  return window_ == 0 ? INT_MAX : (static_cast<int>(lease.pages.size()) + tiers_.available()) * kPageTokens;
}

void WindowPages::grow(Lease& lease, int tokens) {
  while (window_ > 0 && std::ssize(lease.pages) * kPageTokens < tokens) lease.pages.push_back(tiers_.take());
}

void WindowPages::trim(Lease& lease, std::span<const Node> shared, int index) {
  for (; window_ > 0 && lease.first < first_page(index); ++lease.first) {
    if (lease.first < std::ssize(shared)) {
      tiers_.let_go(shared[lease.first], is_spare(lease, lease.first));
    } else {
      tiers_.free(lease.pages[lease.first]);
    }
  }
}

void WindowPages::share(Lease& lease, int page, Node node) {
  if (window_ > 0 && page >= lease.first) lease.pages[page] = tiers_.give(node, lease.pages[page]);
}

void WindowPages::share_copy(const Lease& lease, int page, Node node) {
  if (window_ == 0 || page < lease.first || tiers_.available() == 0) return;
  tiers_.give(node, tiers_.copy(lease.pages[page]));
  tiers_.let_go(node);
}

void WindowPages::release(Lease& lease, std::span<const Node> shared) {
  if (window_ == 0) return;
  // A shorter prefix is still of use without the later pages, so they age first.
  for (int page = static_cast<int>(lease.pages.size()) - 1; page >= 0; --page) {
    if (page >= std::ssize(shared)) {
      if (page >= lease.first) tiers_.free(lease.pages[page]);
    } else if (page >= lease.first) {
      tiers_.let_go(shared[page]);
    } else if (!is_spare(lease, page)) {
      // A system prompt's window stays fresh while chats go on from it, though they no longer see it.
      tiers_.refresh(shared[page]);
    }
  }
  lease = {};
}

}  // namespace trelliq
