#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "engine/doorbell.hpp"
#include "trelliq/request.hpp"

namespace trelliq {

/// Carries one request's events from the engine to its reader, and forced tokens or a cancellation back. Unread events
/// merge, so a slow reader never stalls the engine.
class Mailbox {
 public:
  enum class Until : std::uint8_t { kReadable, kEnded };

  Mailbox(std::shared_ptr<Doorbell> doorbell, JobId id) : doorbell_(std::move(doorbell)), id_(id) {}

  [[nodiscard]] JobId id() const { return id_; }
  void post(Event event);
  void fail(std::exception_ptr failure);
  std::optional<TokenId> take_forced();

  std::optional<Event> take();
  bool wait(Until until, std::chrono::milliseconds timeout);
  void notify(Until until, std::function<void()> wake);
  void force(std::span<const TokenId> tokens);
  void cancel();

 private:
  [[nodiscard]] bool reached(Until until) const { return ended_ || (until == Until::kReadable && unread_); }
  void announce(std::unique_lock<std::mutex> lock);

  std::shared_ptr<Doorbell> doorbell_;
  JobId id_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Event> unread_;
  std::exception_ptr failure_;
  std::deque<TokenId> forced_;
  std::function<void()> wake_;
  Until wake_at_ = Until::kEnded;
  bool ended_ = false;
  bool cancelled_ = false;
};

}  // namespace trelliq
