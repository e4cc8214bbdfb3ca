#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace trelliq {

/// The cores this process can keep busy: its affinity mask less sibling threads, within its cgroup's quota.
int usable_cores();

/// Runs loops on several threads, the caller's among them. One loop at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int threads() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls body(index, thread) for each index below `count`; the caller is thread 0.
  /// An exception skips the indices not yet started, and is thrown here.
  template <class Body>
  void for_each(int count, const Body& body) {
    run(count, &body, [](const void* f, int index, int thread) { (*static_cast<const Body*>(f))(index, thread); });
  }

 private:
  using Call = void (*)(const void* body, int index, int thread);

  void run(int count, const void* body, Call call);
  void take_indices(int thread);
  void work(int thread);
  void stop();

  const void* body_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  // Indices are claimed by counting down, so a worker that wakes late just finds none: no loop waits for a sleeper.
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> loops_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace trelliq
