#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace trelliq {

/// Jobs are numbered in the order they came. Those that a constraint submits are negative, and so go first.
using JobId = std::int64_t;

/// How other threads get the engine's attention. Those that may outlive the engine share it.
class Doorbell {
 public:
  void ring() {
    const std::scoped_lock lock(mutex_);
    rung_ = true;
    wake_.notify_one();
  }

  void cancel(JobId job) {
    const std::scoped_lock lock(mutex_);
    cancelled_.push_back(job);
    rung_ = true;
    wake_.notify_one();
  }

  /// Returns the jobs cancelled since the last call. With `sleep`, it first waits for a ring since then.
  std::vector<JobId> answer(bool sleep) {
    std::unique_lock lock(mutex_);
    if (sleep) wake_.wait(lock, [this] { return rung_; });
    rung_ = false;
    return std::exchange(cancelled_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<JobId> cancelled_;
  bool rung_ = false;
};

}  // namespace trelliq
