#include "engine/page_tiers.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace trelliq {
namespace {

int pop_page(std::vector<int>& stack) {
  const int top = stack.back();
  stack.pop_back();
  return top;
}

}  // namespace

PageTiers::PageTiers(Pool pool, Sizes sizes, int step_pages, std::function<void(Node)> lost)
    : pool_(pool),
      sizes_(sizes),
      // A backed-up page takes room in both tiers, so they are few beside either.
      ahead_(std::min({2 * step_pages, sizes.pages / 4, sizes.host_pages / 4})),
      lost_(std::move(lost)),
      free_(sizes.pages),
      free_on_host_(sizes.host_pages) {
  // Low pages go first and come back first, so memory that is committed as it is touched stays small.
  std::iota(free_.rbegin(), free_.rend(), 0);
  std::iota(free_on_host_.rbegin(), free_on_host_.rend(), 0);
}

std::list<PageTiers::Node>& PageTiers::list_of(Node node) {
  const PrefixIndex::Place& its = place(node);
  Queue& queue = its.page == kNoPage ? spilled_ : its.host_page == kNoPage ? idle_ : backed_up_;
  return its.spare ? queue.spare : queue.others;
}

void PageTiers::enqueue(Node node) { edit(node).queued = list_of(node).insert(list_of(node).end(), node); }

void PageTiers::dequeue(Node node) { list_of(node).erase(place(node).queued); }

void PageTiers::drop_host_page(Node node) {
  if (place(node).host_page != kNoPage) free_on_host_.push_back(std::exchange(edit(node).host_page, kNoPage));
}

void PageTiers::forget(Node node) {
  if (!place(node).exists()) return;
  dequeue(node);
  if (place(node).page != kNoPage) free(place(node).page);
  drop_host_page(node);
  edit(node) = {};
}

void PageTiers::lose(Node node) {
  forget(node);
  if (lost_) lost_(node);
}

bool PageTiers::back_up_next(std::vector<PageCopy>& copies) {
  const auto node = idle_.front();
  if (free_on_host_.empty() && spilled_.size() > 0 && (place(spilled_.front()).spare || !place(node).spare)) {
    lose(spilled_.front());
  }
  if (free_on_host_.empty()) return false;
  dequeue(node);
  edit(node).host_page = pop_page(free_on_host_);
  copies.push_back({PageCopy::Route::kToHost, place(node).page, place(node).host_page, pool_});
  enqueue(node);
  return true;
}

int PageTiers::take() {
  ++taken_;
  if (free_.empty() && backed_up_.size() == 0 && !back_up_next(copies_)) lose(idle_.front());
  if (!free_.empty()) return pop_page(free_);
  const auto node = backed_up_.front();
  dequeue(node);
  const int page = std::exchange(edit(node).page, kNoPage);
  enqueue(node);
  return page;
}

/// The node must be in no queue, or making room could take its page on the host.
int PageTiers::restore(Node node) {
  const int page = take();
  copies_.push_back({PageCopy::Route::kFromHost, place(node).host_page, page, pool_});
  ++restored_;
  return page;
}

int PageTiers::copy(int source) {
  // An idle source may itself be what gives way.
  const int page = take();
  if (page != source) copies_.push_back({PageCopy::Route::kOnDevice, source, page, pool_});
  return page;
}

int PageTiers::copy_part(Node node) {
  if (place(node).page != kNoPage) return copy(place(node).page);
  dequeue(node);
  const int page = restore(node);
  enqueue(node);
  return page;
}

void PageTiers::use(Node node) {
  if (edit(node).users++ == 0 && place(node).exists()) dequeue(node);
}

/// Returns the page of a node that is in use, which is on the device by the next step.
int PageTiers::bring(Node node) {
  if (place(node).page == kNoPage) edit(node).page = restore(node);
  drop_host_page(node);
  return place(node).page;
}

void PageTiers::adopt(const PrefixIndex::Match& match, std::vector<int>& table) {
  const auto whole = std::span(match.whole).subspan(table.size());
  for (const auto node : whole) use(node);
  // The part goes first, while nothing can have pushed it out.
  const int part = match.tokens % kPageTokens == 0 ? kNoPage : copy_part(match.partial);
  for (const auto node : whole) table.push_back(bring(node));
  if (part != kNoPage) table.push_back(part);
}

int PageTiers::give(Node node, int page) {
  use(node);
  if (place(node).page == kNoPage) {
    edit(node).page = page;
  } else {
    free(page);
  }
  return bring(node);
}

void PageTiers::let_go(Node node, bool spare) {
  edit(node).spare = place(node).spare && spare;
  if (--edit(node).users == 0) enqueue(node);
}

void PageTiers::refresh(Node node) {
  if (!place(node).exists()) return;
  use(node);
  let_go(node);
}

void PageTiers::add_copies(Batch& batch) {
  // No more than the step itself took, so that they are done before it is.
  for (int left = std::exchange(taken_, 0) + 1; left > 0 && idle_.size() > 0; --left) {
    if (std::ssize(free_) + backed_up_.size() >= ahead_ || !back_up_next(batch.backups)) break;
  }
  batch.copies.insert(batch.copies.end(), copies_.begin(), copies_.end());
  copies_.clear();
}

void PageTiers::clear() {
  for (const Queue* queue : {&idle_, &backed_up_, &spilled_}) {
    while (queue->size() > 0) lose(queue->front());
  }
  copies_.clear();
}

}  // namespace trelliq
