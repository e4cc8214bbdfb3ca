#include "engine/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "core/math.hpp"
#include "engine/landmarks.hpp"

namespace trelliq {
namespace {

/// The first tokens of `other` that `sequence` could skip.
int skippable(const Sequence& sequence, const Sequence& other, int limit) {
  if (sequence.lease.root != other.lease.root) return 0;
  const auto tokens = sequence.job.tokens().first(std::min(sequence.job.final_tokens(), limit));
  return static_cast<int>(std::ranges::mismatch(tokens, other.job.tokens()).in1 - tokens.begin());
}

/// Whether a sequence that this step advances is about to save state from well after `start` in this one.
bool is_being_saved(const Step& step, const Sequence& sequence, int start) {
  return std::ranges::any_of(step.parts, [&](const Step::Part& part) {
    const std::span marks = part.sequence->snapshots.marks();
    if (marks.empty()) return false;
    const int common = skippable(sequence, *part.sequence, marks.back().index);
    return std::ranges::any_of(marks, [&](const SnapshotPlan::Mark& mark) {
      return mark.index - kRewindTokens <= common && mark.index - start >= SnapshotPlan::kLeastShared;
    });
  });
}

}  // namespace

Scheduler::Scheduler(Options options, SamplerTables tables, ConstraintPool& constraints)
    : options_(std::move(options)),
      tables_(std::move(tables)),
      constraints_(constraints),
      pool_({options_.pages, options_.host_pages}, options_.window, ceil_div(options_.max_rows, kPageTokens)),
      states_(options_.slots, options_.snapshots),
      drafts_(options_.drafting, options_.max_rows, options_.keeps_state),
      room_({options_.max_rows, options_.exact_outputs}) {}

void Scheduler::add(Job job) {
  const auto sequence = std::make_shared<Sequence>(Sequence{std::move(job)});
  if (Constraint constraint = sequence->job.take_constraint()) {
    sequence->constraint = ConstraintPool::open(std::move(constraint));
  }
  if (sequence->job.first_wanted() == sequence->job.limit()) {
    sequence->job.reply().finish(FinishReason::kLength);
    return close(*sequence);
  }
  sequence->job.name_media(media_keys_);
  const auto root_for = [&](int length) { return PrefixIndex::root(options_.variant(length), media_keys_.era()); };
  const int positions = sequence->stretched_for = sequence->job.prompt_positions();
  sequence->lease.root = root_for(positions);
  if (const std::optional<int> length = options_.restart_length; length && positions <= *length) {
    sequence->restart = {*length + sequence->job.prompt_tokens() - positions, root_for(*length + 1)};
  }
  waiting_.emplace(sequence->job.reply().id(), sequence);
}

void Scheduler::cancel(JobId id) {
  if (const auto waiting = waiting_.extract(id)) {
    waiting.mapped()->job.reply().finish(FinishReason::kCancelled);
    return close(*waiting.mapped());
  }
  for (const auto& sequence : running_) {
    if (sequence->job.reply().id() == id) sequence->job.reply().finish(FinishReason::kCancelled);
  }
  retire();
}

void Scheduler::cancel_all() {
  while (!running_.empty()) cancel(running_.back()->job.reply().id());
  while (!waiting_.empty()) cancel(waiting_.begin()->first);
}

StatePool::Content Scheduler::state_of(const Sequence& sequence) const {
  if (!options_.keeps_state) return {};
  const Job& job = sequence.job;
  return {sequence.lease.root, job.tokens().first(std::min(sequence.computed, job.length())), sequence.folded};
}

/// Offers other sequences what this one has computed, and the pages that its window has left behind.
void Scheduler::share(Sequence& sequence) {
  const auto tokens = sequence.job.tokens().first(std::min(sequence.computed, sequence.job.final_tokens()));
  pool_.share(sequence.lease, tokens);
  if (const auto worth = sequence.snapshots.take_due(sequence.computed)) {
    states_.save(sequence.slot, state_of(sequence), *worth);
    // State is of no use without every page up to it.
    pool_.share_all(sequence.lease, tokens);
  }
  pool_.trim(sequence.lease, std::max(static_cast<int>(tokens.size()), sequence.computed - kWindowRewind));
}

// A step that is still running may use this slot, but any step that reuses it runs after that one.
void Scheduler::release(Sequence& sequence) {
  if (const auto worth = sequence.snapshots.take_due(sequence.computed)) {
    states_.save(sequence.slot, state_of(sequence), *worth);
  }
  states_.release(sequence.slot, state_of(sequence));
  const int known = std::min(std::exchange(sequence.computed, 0), sequence.job.length());
  pool_.release(sequence.lease, sequence.job.tokens().first(known));
}

void Scheduler::close(Sequence& sequence) {
  if (sequence.constraint) constraints_.close(std::move(sequence.constraint));
}

void Scheduler::retire() {
  for (const auto& sequence : running_) {
    if (!sequence->ended()) continue;
    release(*sequence);
    close(*sequence);
  }
  std::erase_if(running_, [](const auto& sequence) { return sequence->ended(); });
}

void Scheduler::requeue(std::size_t place) {
  release(*running_[place]);
  waiting_.emplace(running_[place]->job.reply().id(), running_[place]);
  running_.erase(running_.begin() + static_cast<std::ptrdiff_t>(place));
}

void Scheduler::preempt(std::size_t place) {
  requeue(place);
  ++preemptions_;
}

Scheduler::Start Scheduler::find_start(const Sequence& sequence) {
  const std::span<const TokenId> tokens = sequence.job.tokens();
  Start start = {pool_.find(sequence.lease.root, tokens.first(sequence.job.final_tokens()))};
  start.fork = start.pages.tokens;
  // Going back for one need may miss another.
  for (;;) {
    int usable = sequence.job.media().boundary(pool_.windows().usable(start.pages));
    if (options_.keeps_state) {
      start.state = states_.find(sequence.lease.root, tokens.first(usable));
      usable = start.state.tokens;
    }
    if (usable == start.pages.tokens) return start;
    start.pages = pool_.find(sequence.lease.root, tokens.first(usable));
  }
}

/// A constraint may be waiting for a job of its own, so sequences that are only waiting for theirs give way to it.
void Scheduler::make_way_for_constraints() {
  if (waiting_.empty() || waiting_.begin()->first >= 0) return;
  const Sequence& urgent = *waiting_.begin()->second;
  for (std::size_t place = running_.size(); place-- > 0;) {
    if (states_.has_free_slot() && pool_.can_hold(find_start(urgent).pages, urgent.target())) return;
    const Sequence& other = *running_[place];
    const bool nothing_under_way = !other.drawing && other.job.draws_at(other.job.first_wanted());
    if (other.constraint && nothing_under_way && constraints_.lags(*other.constraint)) preempt(place);
  }
}

/// How far a sequence could go in a step of any size.
int Scheduler::limit_of(const Sequence& sequence) const {
  const int target = std::min(sequence.target(), sequence.restart.index);
  // A constraint that is slow is waited for, not raced.
  const bool held_up =
      sequence.constraint && constraints_.lags(*sequence.constraint) && sequence.job.draws_at(target - 1);
  return sequence.job.media().boundary(held_up ? target - 1 : target);
}

/// Gives a sequence its part of the step, if any. Returns false, and does nothing, if there are too few pages.
bool Scheduler::advance(Step& step, const std::shared_ptr<Sequence>& sequence) {
  int limit = limit_of(*sequence);
  // A window moves on after each step, so a shorter one makes room for the next.
  const int reach = sequence->job.media().boundary(pool_.windows().reach(sequence->lease.window));
  if (reach > sequence->computed) limit = std::min(limit, reach);
  if (!pool_.grow(sequence->lease, room_.end_for(*sequence, limit))) return false;
  if (room_.take(step, sequence, limit)) owed_step_ = sequence;
  return true;
}

/// Returns the part's Row::fold_to, and saves what that would lose if it may still be needed. A prompt leaves the log
/// full, for a snapshot to serve many places. A reply folds when it must, and then all that is final, so that most of
/// its steps only read the state.
int Scheduler::fold(const Step::Part& part) {
  const Sequence& sequence = *part.sequence;
  const Job& job = sequence.job;
  const int needed = part.end + part.drafts - kRewindTokens;
  if (part.first < std::max(job.prompt_tokens(), job.first_wanted())) return std::max(sequence.folded, needed);
  if (needed + drafts_.log_room() <= sequence.folded) return sequence.folded;
  if (sequence.folded <= job.final_tokens() && job.final_tokens() < needed) {
    // A long banned string may be under way, and this is the last state that could go back to its start.
    const auto tokens = job.tokens().first(part.first);
    states_.save(sequence.slot, {sequence.lease.root, tokens, sequence.folded}, StatePool::Worth::kSpare);
  }
  return std::max({sequence.folded, needed, job.final_tokens()});
}

void Scheduler::write_rows(Step& step, Step::Part& part) {
  Batch& batch = step.batch;
  Sequence& sequence = *part.sequence;
  const Job& job = sequence.job;
  const int end = part.end + part.drafts;
  const int pages = static_cast<int>(batch.pages.size());
  const auto table = std::span(sequence.lease.pages).first(ceil_div(end, kPageTokens));
  batch.pages.insert(batch.pages.end(), table.begin(), table.end());
  const int window_pages = static_cast<int>(batch.pages.size());
  if (options_.window.window > 0) {
    batch.pages.insert(batch.pages.end(), sequence.lease.window.pages.begin(),
                       sequence.lease.window.pages.begin() + std::ssize(table));
  }
  const int folded = std::exchange(sequence.folded, options_.keeps_state ? fold(part) : 0);
  part.row = static_cast<int>(batch.rows.size());
  for (int index = part.first; index < end; ++index) {
    const int round = std::max(index + 1 - part.end, 0);
    if (index >= part.first_output && index < part.outputs_end) {
      batch.outputs.push_back(static_cast<int>(batch.rows.size()));
      step.outputs.push_back({&sequence, round});
    }
    const TokenId unknown = round > 0 ? part.guesses.at(round - 1) : kLastDrawn;
    Row row = {.token = index < job.length() ? job.tokens()[index] : unknown,
               .slot = sequence.slot,
               .index = index,
               .pages = pages,
               .folded = folded,
               .fold_to = sequence.folded,
               .window_pages = window_pages};
    job.media().place(row, batch.embeddings);
    row.length = std::max(sequence.stretched_for, row.position + 1);
    batch.rows.push_back(row);
  }
}

/// Whether the page that follows a match will be in the index a step from now.
bool Scheduler::is_being_computed(const Sequence& sequence, const PrefixIndex::Match& match) const {
  const int first = static_cast<int>(match.whole.size()) * kPageTokens;
  if (sequence.job.final_tokens() < first + kPageTokens) return false;
  const PrefixIndex::Id parent = match.whole.empty() ? sequence.lease.root : match.whole.back()->second.id;
  const auto page_of = [first](const Sequence& owner) { return owner.job.tokens().subspan(first, kPageTokens); };
  return std::ranges::any_of(running_, [&](const auto& other) {
    return other->lease.parent() == parent &&
           std::min(other->computed, other->job.final_tokens()) >= first + kPageTokens &&
           std::ranges::equal(page_of(*other), page_of(sequence));
  });
}

/// Where the first of the next few waiting sequences that has much in common with this one parts from it, or 0.
int Scheduler::shared_with_waiting(const Sequence& sequence, int start) const {
  auto next = waiting_.begin();
  for (int left = 8; left > 0 && next != waiting_.end(); --left, ++next) {
    const int common = skippable(*next->second, sequence, sequence.job.prompt_tokens());
    if (common - start >= SnapshotPlan::kLeastShared) return common;
  }
  return 0;
}

/// Gives a sequence a slot and the pages of its start, and plans what to keep of it.
void Scheduler::resume(Sequence& sequence, const Start& start) {
  sequence.slot = states_.take(start.state);
  sequence.folded = start.state.folded;
  pool_.adopt(sequence.lease, start.pages);
  sequence.computed = start.pages.tokens;
  if (options_.snapshots == 0 && options_.window.window == 0) return;
  const std::array forks = {start.fork, shared_with_waiting(sequence, sequence.computed)};
  if (options_.window.window > 0) {
    sequence.lease.window.landmarks = window_landmarks(sequence.job, forks, options_.end_tokens);
  }
  if (options_.snapshots == 0) return;
  sequence.snapshots = SnapshotPlan(sequence.job, start.state, forks, options_.end_tokens);
  if (sequence.snapshots.at_start()) states_.save(sequence.slot);
}

/// Starts the oldest waiting sequence, if the step has room for it and the cache for all that it has so far.
bool Scheduler::admit(Step& step) {
  if (waiting_.empty() || !states_.has_free_slot() || room_.is_full()) return false;
  const std::shared_ptr<Sequence> sequence = waiting_.begin()->second;
  if (sequence->must_restart()) {
    sequence->stretched_for = sequence->job.media().position_of(sequence->job.length());
    sequence->lease.root = std::exchange(sequence->restart, {}).root;
  }
  const Start start = find_start(*sequence);
  const bool soon_further = options_.keeps_state ? is_being_saved(step, *sequence, start.pages.tokens)
                                                 : is_being_computed(*sequence, start.pages);
  if (soon_further || !pool_.can_hold(start.pages, sequence->target())) return false;

  waiting_.erase(waiting_.begin());
  running_.push_back(sequence);
  resume(*sequence, start);
  if (!std::exchange(sequence->started, true)) sequence->job.reply().start(start.pages.tokens);
  ask_constraint(*sequence);
  return advance(step, sequence);
}

void Scheduler::add_parts(Step& step) {
  const std::shared_ptr<Sequence> owed = std::exchange(owed_step_, {}).lock();
  if (owed && std::ranges::count(running_, owed) > 0 && limit_of(*owed) > owed->computed) {
    while (!advance(step, owed)) {
      const bool is_newest = running_.back() == owed;
      preempt(running_.size() - 1);
      if (is_newest) break;
    }
    return;
  }
  // Oldest first, so the sequences that are decoding come before the prompts that followed them.
  const std::int64_t preempted_before = preemptions_;
  for (std::size_t next = 0; next < running_.size();) {
    if (advance(step, running_[next])) {
      ++next;
    } else {
      preempt(running_.size() - 1);
    }
  }
  // One that just gave up its pages may have a step under way, and must hear from it before it starts again.
  while (preemptions_ == preempted_before && admit(step)) {
  }
}

Scheduler::Planned Scheduler::plan(Step& step, bool may_draft) {
  step.batch.rows.clear();
  step.batch.pages.clear();
  step.batch.outputs.clear();
  step.batch.backups.clear();
  step.batch.embeddings.clear();
  step.parts.clear();
  step.outputs.clear();
  step.round = step.depth = 0;
  step.planned_at = std::chrono::steady_clock::now();
  room_.clear();
  for (std::size_t place = running_.size(); place-- > 0;) {
    // One that was rewound into folded state, or out of its window, starts again from what the cache has.
    const Sequence& sequence = *running_[place];
    const bool lost =
        sequence.computed < sequence.folded || !pool_.windows().serves(sequence.lease.window, sequence.computed);
    if (lost || sequence.must_restart()) requeue(place);
  }
  for (const auto& sequence : running_) share(*sequence);
  make_way_for_constraints();
  const std::int64_t preempted_before = preemptions_;
  add_parts(step);
  if (step.parts.empty()) return preemptions_ == preempted_before ? Planned::kNothing : Planned::kTryAgain;
  if (may_draft) drafts_.plan(step, pool_);
  for (Step::Part& part : step.parts) write_rows(step, part);
  pool_.add_copies(step.batch);
  states_.add_copies(step.batch);
  ++steps_;
  return Planned::kStep;
}

void Scheduler::ask_constraint(Sequence& sequence) {
  if (sequence.constraint) constraints_.ask(sequence.constraint, sequence.job.generated());
}

void Scheduler::wait_for_constraints(Step& step) {
  step.round == 0 ? constraints_.start_waiting() : constraints_.wait_again();
  for (std::size_t place = 0; place < step.outputs.size(); ++place) {
    Step::Output& output = step.outputs[place];
    Sequence& sequence = *output.owner;
    const int index = step.row_of(place).index;
    output.skipped = output.round != step.round || sequence.ended() || index >= sequence.job.length() ||
                     (output.round > 0 && index >= sequence.computed);
    if (!output.skipped && sequence.constraint && sequence.job.draws_at(index) &&
        !constraints_.wait(*sequence.constraint)) {
      output.skipped = true;
      sequence.go_back_to(index);
    }
  }
}

/// Returns false if the job has ended instead.
bool Scheduler::prepare_draw(Sequence& sequence, Draw& draw) {
  Reply& reply = sequence.job.reply();
  try {
    ConstraintPool::Answer answer =
        sequence.constraint ? constraints_.take(*sequence.constraint) : ConstraintPool::Answer();
    if (answer.failure) {
      reply.fail(std::move(answer.failure));
    } else if (const std::optional<Draw> next = sequence.job.next_draw(std::move(answer.restriction), tables_)) {
      draw = *next;
      draw.slot = sequence.slot;
      sequence.drawing = true;
    }
  } catch (const std::exception&) {
    reply.fail(std::current_exception());
  }
  return !sequence.ended();
}

void Scheduler::prepare_draws(Step& step) {
  step.draws.assign(step.outputs.size(), Draw());
  for (std::size_t place = 0; place < step.outputs.size(); ++place) {
    Step::Output& output = step.outputs[place];
    if (output.skipped) continue;
    Job& job = output.owner->job;
    if (const int index = step.row_of(place).index; job.draws_at(index)) {
      output.skipped = !prepare_draw(*output.owner, step.draws[place]);
      if (!output.skipped && output.round > 0) job.reply().count_accepted();
    } else {
      step.draws[place] = job.report_on(index, tables_);
    }
  }
  retire();
}

/// Returns true if the token that was drawn is the draft in the next row.
bool Scheduler::accept(const Step& step, std::size_t output, const Sample& sample) {
  Sequence& sequence = *step.outputs[output].owner;
  Job& job = sequence.job;
  const bool drew = job.draws_at(job.first_wanted());
  const int length = job.length();
  job.accept(sample, tables_.vocabulary);
  if (drew) sequence.drawing = false;
  if (sequence.ended() && waiting_.erase(job.reply().id()) > 0) close(sequence);
  if (sequence.ended() || !drew) return false;

  ask_constraint(sequence);
  if (job.length() <= length) {
    sequence.go_back_to(job.first_wanted());
    return false;
  }
  if (output + 1 == step.outputs.size() || step.outputs[output + 1].round == 0) {
    if (step.round == 0) sequence.acceptance.fade();
    return false;
  }
  const bool accepted = step.row_of(output + 1).token == sample.token;
  sequence.acceptance.count(accepted);
  if (accepted) ++sequence.computed;
  return accepted;
}

bool Scheduler::complete(Step& step, std::span<const Sample> samples) {
  for (const Step::Part& part : step.parts) {
    Job& job = part.sequence->job;
    if (part.first < job.prompt_tokens()) job.reply().count_computed(part.end, part.end < job.prompt_tokens());
  }
  bool again = false;
  for (std::size_t output = 0; output < samples.size(); ++output) {
    if (step.outputs[output].skipped || step.outputs[output].owner->ended()) continue;
    again = accept(step, output, samples[output]) || again;
  }
  retire();
  ++step.round;
  if (again) return true;
  drafts_.record(step);
  step.outputs.clear();
  step.parts.clear();
  return false;
}

void Scheduler::fail_started(const std::exception_ptr& failure) {
  for (const auto& sequence : running_) {
    sequence->job.reply().fail(failure);
    sequence->computed = 0;
  }
  retire();
  std::erase_if(waiting_, [&](const auto& entry) {
    if (!entry.second->drawing && entry.second->scored <= entry.second->job.first_wanted()) return false;
    entry.second->job.reply().fail(failure);
    close(*entry.second);
    return true;
  });
  pool_.clear();
  states_.clear();
}

void Scheduler::report(EngineStats& stats) const {
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.steps = steps_;
  stats.preemptions = preemptions_;
  pool_.report(stats);
  states_.report(stats);
}

}  // namespace trelliq
