#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <string>
#include <thread>
#include <utility>

#include "trelliq/progress.hpp"

namespace trelliq::quantize {

/// Counts the work of any thread, and reports it on the thread that made it. If a report throws, so do
/// the other threads, as they next count.
class Meter {
 public:
  explicit Meter(OnProgress report) : report_(std::move(report)) {}

  void begin(std::string stage, std::int64_t total, std::int64_t done = 0) {
    stage_ = std::move(stage);
    total_ = total;
    done_ = done;
    tell();
  }

  void add(std::int64_t work) {
    done_ += work;
    pulse();
  }

  /// For long loops that count nothing, so that they can be abandoned.
  void pulse() {
    if (abandoned_) std::rethrow_exception(reason_);
    if (std::this_thread::get_id() == owner_ && Clock::now() - told_ > std::chrono::milliseconds(100)) tell();
  }

  void end() {
    done_ = total_;
    tell();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void tell() {
    told_ = Clock::now();
    try {
      if (report_) report_({stage_, std::min<std::int64_t>(done_, total_), total_});
    } catch (...) {
      reason_ = std::current_exception();
      abandoned_ = true;
      throw;
    }
  }

  OnProgress report_;
  std::thread::id owner_ = std::this_thread::get_id();
  Clock::time_point told_;
  std::string stage_;
  std::int64_t total_ = 0;
  std::atomic<std::int64_t> done_ = 0;
  std::exception_ptr reason_;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace trelliq::quantize
