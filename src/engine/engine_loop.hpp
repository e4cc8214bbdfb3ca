#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backends/backend.hpp"
#include "engine/draft_pass.hpp"
#include "engine/scheduler.hpp"

namespace trelliq {

/// The engine's thread. On a GPU, step n + 1 is queued before step n ends, and its draws are worked out, from step n's
/// tokens, while its rows are computed:
///
///   device   rows n      | draws n | rows n + 1                                         | draws n + 1
///   host     submit n + 1          | complete n, constraints, draw n + 1, submit n + 2  |
///
/// Drafts follow a token that the host has seen, so a step that has them starts and ends with nothing queued.
class EngineLoop {
 public:
  EngineLoop(std::unique_ptr<Runner> runner, Scheduler::Options options, SamplerTables tables);
  EngineLoop(const EngineLoop&) = delete;
  EngineLoop& operator=(const EngineLoop&) = delete;
  ~EngineLoop();

  /// Queues them together, and returns a mailbox for each.
  std::vector<std::shared_ptr<Mailbox>> add(std::vector<JobSettings> jobs);
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] int max_rows() const { return scheduler_.max_rows(); }

 private:
  void run();
  void take_arrivals(bool sleep);
  /// Returns false if there was nothing to do.
  bool advance();
  void draw(Step& step);
  /// Returns true if the step needs another round of draws.
  bool complete_queued();
  void abandon_queued();
  template <class Work>
  void schedule(const Work& work);

  std::array<Step, 2> steps_;  // They outlive the runner, which writes into their jobs.
  Step* queued_ = nullptr;     // Drawn, and not yet completed.
  DraftPass draft_pass_;
  std::unique_ptr<Runner> runner_;
  std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  ConstraintPool constraints_{doorbell_};

  // Held for each change, so that a reader who has seen a request end also sees its pages free.
  mutable std::mutex scheduling_;
  Scheduler scheduler_;
  std::chrono::duration<double> scheduling_time_{};

  mutable std::mutex arriving_;
  std::vector<Job> arrivals_;
  JobId next_id_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace trelliq
