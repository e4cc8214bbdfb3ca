#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/draft_planner.hpp"
#include "engine/state_pool.hpp"
#include "engine/step.hpp"
#include "engine/step_room.hpp"

namespace trelliq {

/// Decides what each step computes. Requests run in the order they came: when pages run out, the newest gives its
/// pages up, and later resumes from whatever of them the cache has kept.
///
/// A step goes through plan(), prepare_draws() and complete(). The next may be planned before this one is completed,
/// on the guess that every sequence goes on from the token being drawn; a row for which that was wrong is wasted. A
/// step with drafts is on its own, and repeats the last two for as long as any are accepted.
class Scheduler {
 public:
  struct Options {
    int pages;
    int host_pages;
    int max_rows;  ///< A span may have more, in a step of its own.
    /// From a prompt's length, a number that tells apart those for which the same tokens give different keys.
    std::function<int(int)> variant;
    /// A sequence that outgrows it is computed again, as a prompt of that length would be.
    std::optional<int> restart_length = {};
    int slots = kMaxOutputs;
    bool keeps_state = false;
    int snapshots = 0;
    std::vector<TokenId> end_tokens = {};  ///< Those that end a message.
    DraftSettings drafting = {};
    int exact_outputs = 0;  ///< As in StepRoom.
    WindowPages::Options window = {};
  };

  Scheduler(Options options, SamplerTables tables, ConstraintPool& constraints);

  void add(Job job);
  void cancel(JobId id);
  void cancel_all();

  enum class Planned : std::uint8_t { kStep, kTryAgain, kNothing };
  /// Whether to complete the step under way before planning the next, so that it can have drafts.
  bool expects_drafts() { return drafts_.expects_drafts(running_); }
  /// `may_draft` only if no step is under way.
  Planned plan(Step& step, bool may_draft);
  /// Gives the step's constraints a little time to answer. It changes nothing that report() reads.
  void wait_for_constraints(Step& step);
  /// The step before it must have been completed.
  void prepare_draws(Step& step);
  /// Returns true if drafts were accepted, and the step needs another round of draws.
  bool complete(Step& step, std::span<const Sample> samples);
  /// After a step has failed: ends the jobs that had reached the device, and trusts nothing in the cache.
  void fail_started(const std::exception_ptr& failure);

  void report(EngineStats& stats) const;
  [[nodiscard]] int max_rows() const { return options_.max_rows; }
  SamplerTables& tables() { return tables_; }

 private:
  /// Where a sequence can start: as far in as there are pages, a window and state, and not inside a span.
  struct Start {
    PrefixIndex::Match pages;
    StatePool::Match state = {};
    int fork = 0;  ///< How far there are pages.
  };

  [[nodiscard]] StatePool::Content state_of(const Sequence& sequence) const;
  void share(Sequence& sequence);
  void release(Sequence& sequence);
  void close(Sequence& sequence);
  void retire();
  void requeue(std::size_t place);
  void preempt(std::size_t place);
  Start find_start(const Sequence& sequence);
  void make_way_for_constraints();
  [[nodiscard]] int limit_of(const Sequence& sequence) const;
  bool advance(Step& step, const std::shared_ptr<Sequence>& sequence);
  void add_parts(Step& step);
  int fold(const Step::Part& part);
  void write_rows(Step& step, Step::Part& part);
  [[nodiscard]] bool is_being_computed(const Sequence& sequence, const PrefixIndex::Match& match) const;
  [[nodiscard]] int shared_with_waiting(const Sequence& sequence, int start) const;
  void resume(Sequence& sequence, const Start& start);
  bool admit(Step& step);
  void ask_constraint(Sequence& sequence);
  bool prepare_draw(Sequence& sequence, Draw& draw);
  bool accept(const Step& step, std::size_t output, const Sample& sample);

  Options options_;
  SamplerTables tables_;
  ConstraintPool& constraints_;
  PagePool pool_;
  StatePool states_;
  DraftPlanner drafts_;
  std::vector<std::shared_ptr<Sequence>> running_;  // Oldest first.
  std::map<JobId, std::shared_ptr<Sequence>> waiting_;
  MediaKeys media_keys_;
  StepRoom room_;
  std::weak_ptr<Sequence> owed_step_;  // Its span didn't fit in the last step, and has the next to itself.
  std::int64_t steps_ = 0;
  std::int64_t preemptions_ = 0;
};

}  // namespace trelliq
