#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backends/batch.hpp"
#include "engine/constraint_pool.hpp"
#include "engine/job.hpp"
#include "engine/page_pool.hpp"

namespace trelliq {

/// Decides what each step computes. Requests run in the order they came: when pages run out, the newest gives its
/// pages up, and later resumes from whatever of them the cache has kept.
///
/// A step goes through plan(), prepare_draws() and complete(). The next may be planned before this one is completed,
/// on the guess that every sequence goes on from the token being drawn; a row for which that was wrong is wasted.
class Scheduler {
 public:
  /// A job and how far the steps planned so far take it.
  struct Sequence {
    Job job;
    std::shared_ptr<ConstraintPool::Call> constraint = {};
    PagePool::Lease lease = {};
    int slot = 0;          ///< While it runs.
    int computed = 0;      ///< Tokens in the cache.
    bool drawing = false;  ///< Whether a token is being drawn that the job hasn't got yet.
    bool started = false;

    /// The tokens that it needs in the cache to go on.
    [[nodiscard]] int target() const { return std::min(job.length() + (drawing ? 1 : 0), job.limit()); }
    [[nodiscard]] bool ended() const { return job.reply().ended(); }
  };

  struct Step {
    Batch batch;
    std::vector<Draw> draws;
    std::vector<std::shared_ptr<Sequence>> owners;  ///< For each output.
    std::vector<bool> wasted;
  };

  struct Options {
    int pages;
    int host_pages;
    int max_rows;
    /// From a prompt's length, a number that tells apart those for which the same tokens give different keys.
    std::function<int(int)> variant;
  };

  Scheduler(Options options, SamplerTables tables, ConstraintPool& constraints);

  void add(Job job);
  void cancel(JobId id);
  void cancel_all();

  enum class Planned : std::uint8_t { kStep, kTryAgain, kNothing };
  Planned plan(Step& step);
  /// Gives the step's constraints a little time to answer. It changes nothing that report() reads.
  void wait_for_constraints(Step& step);
  /// The step before it must have been completed.
  void prepare_draws(Step& step);
  void complete(Step& step, std::span<const Sample> samples);
  /// After a step has failed: ends the jobs that had reached the device, and trusts nothing in the cache.
  void fail_started(const std::exception_ptr& failure);

  void report(EngineStats& stats) const;
  [[nodiscard]] int max_rows() const { return options_.max_rows; }

 private:
  void release(Sequence& sequence);
  void close(Sequence& sequence);
  void retire();
  void preempt(std::size_t place);
  PrefixIndex::Match find_prefix(const Sequence& sequence);
  void make_way_for_constraints();
  [[nodiscard]] int planned_end(const Step& step, const Sequence& sequence) const;
  void add_rows(Step& step, const std::shared_ptr<Sequence>& sequence, int end);
  [[nodiscard]] bool is_being_computed(const Sequence& sequence, const PrefixIndex::Match& match) const;
  bool admit(Step& step);
  void ask_constraint(Sequence& sequence);
  bool prepare_draw(Sequence& sequence, Draw& draw);

  Options options_;
  SamplerTables tables_;
  ConstraintPool& constraints_;
  PagePool pool_;
  std::vector<int> free_slots_;
  std::vector<std::shared_ptr<Sequence>> running_;  // Oldest first.
  std::map<JobId, std::shared_ptr<Sequence>> waiting_;
  std::int64_t steps_ = 0;
  std::int64_t preemptions_ = 0;
};

}  // namespace trelliq
