#include <utility>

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

bool Generation::ready(std::chrono::milliseconds timeout) const { return !mailbox_ || mailbox_->wait(timeout); }

Event Generation::finish() {
  Event all;
  while (const std::optional<Event> event = next()) merge(all, *event);
  return all;
}

void Generation::cancel() {
  if (mailbox_) mailbox_->cancel();
}

}  // namespace trelliq
