#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backends/backend.hpp"
#include "engine/scheduler.hpp"

namespace trelliq {

/// The engine's thread. It plans and queues the next step while the device runs this one, and sleeps when idle.
class EngineLoop {
 public:
  EngineLoop(std::unique_ptr<Runner> runner, Scheduler::Limits limits, const Vocabulary& vocabulary);
  EngineLoop(const EngineLoop&) = delete;
  EngineLoop& operator=(const EngineLoop&) = delete;
  ~EngineLoop();

  [[nodiscard]] std::shared_ptr<Mailbox> make_mailbox() const { return std::make_shared<Mailbox>(any_cancelled_); }
  void add(std::vector<Job> jobs);

 private:
  void run();
  /// Returns false when it is time to stop.
  bool take_arrivals();
  void advance();
  void abandon_steps();

  std::vector<Scheduler::Step> steps_;  // A ring. It outlives the runner, which writes into its jobs.
  std::unique_ptr<Runner> runner_;
  Scheduler scheduler_;
  const Vocabulary& vocabulary_;
  std::size_t submitted_ = 0;
  std::size_t collected_ = 0;

  std::shared_ptr<std::atomic<bool>> any_cancelled_ = std::make_shared<std::atomic<bool>>(false);
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Job> arrivals_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace trelliq
