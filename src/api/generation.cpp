#include <utility>

#include "api/waiting.hpp"
#include "engine/mailbox.hpp"
#include "trelliq/engine.hpp"

namespace trelliq {

Generation::Generation(std::shared_ptr<Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}

Generation& Generation::operator=(Generation&& other) noexcept {
  const Generation replaced(std::exchange(mailbox_, std::exchange(other.mailbox_, nullptr)));
  return *this;
}

Generation::~Generation() { cancel(); }

std::optional<Event> Generation::next() { return mailbox_ ? mailbox_->take() : std::nullopt; }

bool Generation::ready(std::chrono::milliseconds timeout) const {
  return !mailbox_ || mailbox_->wait(Mailbox::Until::kReadable, timeout);
}

Event Generation::finish(const std::function<void()>& while_waiting) {
  if (!mailbox_) return {};
  while (!mailbox_->wait(Mailbox::Until::kEnded, kWaitingInterval)) {
    if (while_waiting) while_waiting();
  }
  Event all = next().value_or(Event{});
  next();  // Throws if the request failed after those events.
  return all;
}

void Generation::when_ready(std::function<void()> wake) {
  mailbox_ ? mailbox_->notify(Mailbox::Until::kReadable, std::move(wake)) : wake();
}

void Generation::when_finished(std::function<void()> wake) {
  mailbox_ ? mailbox_->notify(Mailbox::Until::kEnded, std::move(wake)) : wake();
}

void Generation::force(std::span<const TokenId> tokens) {
  if (mailbox_) mailbox_->force(tokens);
}

void Generation::cancel() {
  if (mailbox_) mailbox_->cancel();
}

}  // namespace trelliq
