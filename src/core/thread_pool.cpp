#include "core/thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "core/math.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

// A step's loops follow each other within microseconds, less than it takes to wake a sleeping thread.
int wait_for_change(const std::atomic<int>& value, int old) {
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  for (int spins = 1; value.load() == old; ++spins) {
    if (spins % 1024 != 0) continue;
    if (std::chrono::steady_clock::now() > give_up) value.wait(old);
    std::this_thread::yield();
  }
  return value.load();
}

}  // namespace

int usable_cores() {
  int cores = static_cast<int>(std::thread::hardware_concurrency());
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> physical;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string siblings = std::to_string(cpu);
      std::ifstream(concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >> siblings;
      physical.insert(siblings);
    }
    // With very few cores the arithmetic is the limit, and sibling threads still add to it.
    cores = std::max(static_cast<int>(physical.size()), std::min(CPU_COUNT(&allowed), 4));
  }
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = static_cast<int>(std::min<std::int64_t>(cores, ceil_div(quota, period)));
  }
  return std::max(cores, 1);
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (const std::system_error& error) {
    stop();
    throw DeviceError(concat("Could not start ", threads, " threads (", error.what(), "). Ask for fewer."));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* body, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) call(body, index, 0);
    return;
  }
  body_ = body;
  call_ = call;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  ++loops_;
  loops_.notify_all();
  take_indices(0);
  for (int left = unfinished_; left != 0;) left = wait_for_change(unfinished_, left);
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_indices(int thread) {
  for (int left = unclaimed_--; left > 0; left = unclaimed_--) {
    try {
      if (!failed_) call_(body_, count_ - left, thread);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

void ThreadPool::work(int thread) {
  for (int seen = 0; !stopping_;) {
    seen = wait_for_change(loops_, seen);
    take_indices(thread);
  }
}

}  // namespace trelliq
