#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "backends/batch.hpp"
#include "engine/job.hpp"

namespace trelliq {

/// Decides what each step computes. Requests run in the order they came: when pages run out, the newest gives its
/// pages up, and is computed again later.
class Scheduler {
 public:
  /// A job and how far the steps planned so far take it.
  struct Sequence {
    Job job;
    std::vector<int> pages = {};
    int slot = 0;      ///< While it runs.
    int computed = 0;  ///< Tokens in the cache.
    int awaited = 0;   ///< Tokens drawn by steps that haven't been completed.

    [[nodiscard]] int length() const { return static_cast<int>(job.tokens().size()) + awaited; }
  };

  struct Step {
    Batch batch;
    std::vector<std::shared_ptr<Sequence>> owners;  ///< For each output.
  };

  struct Limits {
    int pages;
    int max_rows;
    int vocab_size;
  };

  explicit Scheduler(Limits limits);

  void add(Job job);
  /// Plans the next step, which may follow one that isn't completed. Returns false if there is nothing to run.
  bool plan(Step& step);
  void complete(Step& step, std::span<const Sample> samples, const Vocabulary& vocabulary);

  /// Ends the jobs that were cancelled, or all of them.
  void cancel(bool all);
  /// Ends the jobs that had reached the device.
  void fail_started(const std::exception_ptr& failure);

  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }

 private:
  void release(Sequence& sequence);
  bool grow(Sequence& sequence);
  void retire();
  void make_room();
  void admit();
  void add_rows(Step& step, const std::shared_ptr<Sequence>& sequence) const;

  Limits limits_;
  std::vector<int> free_pages_;
  std::vector<int> free_slots_;
  std::vector<std::shared_ptr<Sequence>> running_;  // Oldest first.
  std::deque<std::shared_ptr<Sequence>> waiting_;
};

}  // namespace trelliq
