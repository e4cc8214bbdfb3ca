#include "engine/mailbox.hpp"

#include <utility>

namespace trelliq {
namespace {

void merge(Event& earlier, const Event& later) {
  earlier.tokens.insert(earlier.tokens.end(), later.tokens.begin(), later.tokens.end());
  earlier.logprobs.insert(earlier.logprobs.end(), later.logprobs.begin(), later.logprobs.end());
  earlier.text += later.text;
  earlier.finish = later.finish;
  earlier.usage = later.usage;
}

}  // namespace

void Mailbox::post(const Event& event) {
  {
    const std::scoped_lock lock(mutex_);
    merge(unread_ ? *unread_ : unread_.emplace(), event);
    ended_ = event.finish.has_value();
  }
  changed_.notify_all();
}

void Mailbox::fail(std::exception_ptr failure) {
  {
    const std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
    ended_ = true;
  }
  changed_.notify_all();
}

std::optional<Event> Mailbox::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return readable(); });
  if (!unread_ && failure_) std::rethrow_exception(failure_);
  return std::exchange(unread_, std::nullopt);
}

bool Mailbox::wait(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [this] { return readable(); });
}

bool Mailbox::wait_for_end(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [this] { return ended_; });
}

void Mailbox::cancel() {
  const std::scoped_lock lock(mutex_);
  if (ended_) return;
  cancelled_ = true;
  *any_cancelled_ = true;
}

}  // namespace trelliq
