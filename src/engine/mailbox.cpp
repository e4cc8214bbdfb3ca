#include "engine/mailbox.hpp"

#include <iterator>
#include <utility>

namespace trelliq {
namespace {

template <class T>
void append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

void merge(Event& earlier, Event& later) {
  append(earlier.tokens, later.tokens);
  append(earlier.logprobs, later.logprobs);
  append(earlier.top_logprobs, later.top_logprobs);
  append(earlier.prompt_logprobs, later.prompt_logprobs);
  append(earlier.prompt_top_logprobs, later.prompt_top_logprobs);
  append(earlier.logits, later.logits);
  for (const int end : later.text_ends) earlier.text_ends.push_back(static_cast<int>(earlier.text.size()) + end);
  earlier.text += later.text;
  earlier.stop_cause = later.stop_cause;
  earlier.stop_string = std::move(later.stop_string);
  earlier.finish = later.finish;
  earlier.usage = later.usage;
}

}  // namespace

void Mailbox::announce(std::unique_lock<std::mutex> lock) {
  const std::function<void()> wake = reached(wake_at_) ? std::exchange(wake_, nullptr) : nullptr;
  lock.unlock();
  changed_.notify_all();
  if (wake) wake();
}

void Mailbox::post(Event event) {
  std::unique_lock lock(mutex_);
  ended_ = event.finish.has_value();
  if (unread_) {
    merge(*unread_, event);
  } else {
    unread_ = std::move(event);
  }
  announce(std::move(lock));
}

void Mailbox::fail(std::exception_ptr failure) {
  std::unique_lock lock(mutex_);
  failure_ = std::move(failure);
  ended_ = true;
  announce(std::move(lock));
}

std::optional<TokenId> Mailbox::take_forced() {
  const std::scoped_lock lock(mutex_);
  if (forced_.empty()) return std::nullopt;
  const TokenId token = forced_.front();
  forced_.pop_front();
  return token;
}

std::optional<Event> Mailbox::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return reached(Until::kReadable); });
  if (!unread_ && failure_) std::rethrow_exception(failure_);
  return std::exchange(unread_, std::nullopt);
}

bool Mailbox::wait(Until until, std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (timeout == timeout.zero()) return reached(until);
  return changed_.wait_for(lock, timeout, [&] { return reached(until); });
}

void Mailbox::notify(Until until, std::function<void()> wake) {
  std::unique_lock lock(mutex_);
  wake_ = std::move(wake);
  wake_at_ = until;
  announce(std::move(lock));
}

void Mailbox::force(std::span<const TokenId> tokens) {
  const std::scoped_lock lock(mutex_);
  if (!ended_) forced_.insert(forced_.end(), tokens.begin(), tokens.end());
}

void Mailbox::cancel() {
  const std::scoped_lock lock(mutex_);
  if (!ended_ && !std::exchange(cancelled_, true)) doorbell_->cancel(id_);
}

}  // namespace trelliq
