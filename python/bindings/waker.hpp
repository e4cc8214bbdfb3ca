// How the engine's thread wakes an event loop, or a reader of many requests, without taking the GIL.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "trelliq/error.hpp"

namespace trelliq::python {

/// One file descriptor for any number of requests. It is readable while there are keys to take.
class Waker {
 public:
  Waker() {
    if (shared_->file < 0) throw Error("This process has too many open files. Close some, or raise its limit.");
  }

  [[nodiscard]] int fileno() const { return shared_->file; }

  [[nodiscard]] std::function<void()> signal(std::int64_t key) const {
    return [shared = shared_, key] {
      const std::scoped_lock lock(shared->mutex);
      if (shared->keys.empty()) eventfd_write(shared->file, 1);
      shared->keys.push_back(key);
    };
  }

  /// Returns once there are keys, a signal has come or the time is up.
  void wait(int milliseconds) const {
    pollfd readable = {shared_->file, POLLIN, 0};
    poll(&readable, 1, milliseconds);
  }

  [[nodiscard]] std::vector<std::int64_t> take() const {
    const std::scoped_lock lock(shared_->mutex);
    eventfd_t count = 0;
    eventfd_read(shared_->file, &count);
    return std::exchange(shared_->keys, {});
  }

 private:
  struct Shared {
    ~Shared() { close(file); }
    int file = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    std::mutex mutex;
    std::vector<std::int64_t> keys;
  };
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace trelliq::python
