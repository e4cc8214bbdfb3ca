#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "trelliq/request.hpp"

namespace trelliq {

/// Carries one request's events from the engine to its reader, and a cancellation back. Unread events merge, so a slow
/// reader never stalls the engine.
class Mailbox {
 public:
  /// `any_cancelled` is raised along with this request's own flag, so that the engine needn't look at each every step.
  explicit Mailbox(std::shared_ptr<std::atomic<bool>> any_cancelled) : any_cancelled_(std::move(any_cancelled)) {}

  void post(const Event& event);
  void fail(std::exception_ptr failure);
  [[nodiscard]] bool cancelled() const { return cancelled_; }

  std::optional<Event> take();
  bool wait(std::chrono::milliseconds timeout);
  bool wait_for_end(std::chrono::milliseconds timeout);
  void cancel();

 private:
  [[nodiscard]] bool readable() const { return unread_ || ended_; }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Event> unread_;
  std::exception_ptr failure_;
  bool ended_ = false;
  std::atomic<bool> cancelled_ = false;
  std::shared_ptr<std::atomic<bool>> any_cancelled_;
};

}  // namespace trelliq
