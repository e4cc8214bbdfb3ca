#include "engine/scheduler.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/math.hpp"

namespace trelliq {

Scheduler::Scheduler(Options options, SamplerTables tables, ConstraintPool& constraints)
    : options_(std::move(options)),
      tables_(std::move(tables)),
      constraints_(constraints),
      pool_(options_.pages, options_.host_pages, ceil_div(options_.max_rows, kPageTokens)),
      free_slots_(kMaxOutputs) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Job job) {
  const auto sequence = std::make_shared<Sequence>(Sequence{std::move(job)});
  if (Constraint constraint = sequence->job.take_constraint()) {
    sequence->constraint = ConstraintPool::open(std::move(constraint));
  }
  if (sequence->job.first_wanted() == sequence->job.limit()) {
    sequence->job.reply().finish(FinishReason::kLength);
    return close(*sequence);
  }
  sequence->lease.root = PrefixIndex::root(options_.variant(sequence->job.prompt_tokens()));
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

// A step that is still running may use this slot, but any step that reuses it runs after that one.
void Scheduler::release(Sequence& sequence) {
  const int known = std::min(std::exchange(sequence.computed, 0), sequence.job.length());
  pool_.release(sequence.lease, sequence.job.tokens().first(known));
  free_slots_.push_back(sequence.slot);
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

void Scheduler::preempt(std::size_t place) {
  release(*running_[place]);
  waiting_.emplace(running_[place]->job.reply().id(), running_[place]);
  running_.erase(running_.begin() + static_cast<std::ptrdiff_t>(place));
  ++preemptions_;
}

PrefixIndex::Match Scheduler::find_prefix(const Sequence& sequence) {
  return pool_.find(sequence.lease.root, sequence.job.tokens().first(sequence.job.final_tokens()));
}

/// A constraint may be waiting for a job of its own, so sequences that are only waiting for theirs give way to it.
void Scheduler::make_way_for_constraints() {
  if (waiting_.empty() || waiting_.begin()->first >= 0) return;
  const Sequence& urgent = *waiting_.begin()->second;
  for (std::size_t place = running_.size(); place-- > 0;) {
    if (!free_slots_.empty() && pool_.can_hold(find_prefix(urgent), urgent.target())) return;
    const Sequence& other = *running_[place];
    const bool nothing_under_way = !other.drawing && other.job.draws_at(other.job.first_wanted());
    if (other.constraint && nothing_under_way && constraints_.lags(*other.constraint)) preempt(place);
  }
}

/// How far the room that is left in a step takes a sequence.
int Scheduler::planned_end(const Step& step, const Sequence& sequence) const {
  const int free_rows = options_.max_rows - static_cast<int>(step.batch.rows.size());
  const int free_outputs = kMaxOutputs - static_cast<int>(step.batch.outputs.size());
  const int first_output = std::max(sequence.computed, sequence.job.first_wanted());
  const int end = std::min({sequence.target(), sequence.computed + free_rows, first_output + free_outputs});
  // A constraint that is slow is waited for, not raced.
  const bool held_up = sequence.constraint && constraints_.lags(*sequence.constraint);
  return held_up && sequence.job.draws_at(end - 1) && end == sequence.target() ? end - 1 : end;
}

void Scheduler::add_rows(Step& step, const std::shared_ptr<Sequence>& sequence, int end) {
  if (end <= sequence->computed) return;
  Batch& batch = step.batch;
  const Job& job = sequence->job;
  const int pages = static_cast<int>(batch.pages.size());
  const auto table = std::span(sequence->lease.pages).first(ceil_div(end, kPageTokens));
  batch.pages.insert(batch.pages.end(), table.begin(), table.end());
  for (int index = std::exchange(sequence->computed, end); index < end; ++index) {
    if (index >= job.first_wanted()) {
      batch.outputs.push_back(static_cast<int>(batch.rows.size()));
      step.owners.push_back(sequence);
    }
    batch.rows.push_back({.token = index < job.length() ? job.tokens()[index] : kLastDrawn,
                          .slot = sequence->slot,
                          .index = index,
                          .position = index,
                          .length = std::max(job.prompt_tokens(), index + 1),
                          .pages = pages});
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

/// Starts the oldest waiting sequence, if the step has room for it and the cache for all that it has so far.
bool Scheduler::admit(Step& step) {
  const bool full = std::ssize(step.batch.rows) == options_.max_rows || step.owners.size() == kMaxOutputs;
  if (waiting_.empty() || free_slots_.empty() || full) return false;
  const std::shared_ptr<Sequence> sequence = waiting_.begin()->second;
  Job& job = sequence->job;
  const PrefixIndex::Match match = find_prefix(*sequence);
  if (is_being_computed(*sequence, match) || !pool_.can_hold(match, sequence->target())) return false;

  waiting_.erase(waiting_.begin());
  running_.push_back(sequence);
  sequence->slot = free_slots_.back();
  free_slots_.pop_back();
  pool_.adopt(sequence->lease, match);
  sequence->computed = match.tokens;
  if (!std::exchange(sequence->started, true)) job.reply().count_cached(match.tokens);
  ask_constraint(*sequence);
  const int end = planned_end(step, *sequence);
  pool_.grow(sequence->lease, end);
  add_rows(step, sequence, end);
  return true;
}

Scheduler::Planned Scheduler::plan(Step& step) {
  step.batch.rows.clear();
  step.batch.pages.clear();
  step.batch.outputs.clear();
  step.batch.backups.clear();
  step.owners.clear();
  for (const auto& sequence : running_) {
    pool_.share(sequence->lease,
                sequence->job.tokens().first(std::min(sequence->computed, sequence->job.final_tokens())));
  }
  make_way_for_constraints();
  // Oldest first, so the sequences that are decoding come before the prompts that followed them.
  const std::int64_t preempted_before = preemptions_;
  for (std::size_t next = 0; next < running_.size();) {
    const int end = planned_end(step, *running_[next]);
    if (pool_.grow(running_[next]->lease, end)) {
      add_rows(step, running_[next++], end);
    } else {
      preempt(running_.size() - 1);
    }
  }
  // One that just gave up its pages may have a step under way, and must hear from it before it starts again.
  while (preemptions_ == preempted_before && admit(step)) {
  }
  if (step.batch.rows.empty()) return preemptions_ == preempted_before ? Planned::kNothing : Planned::kTryAgain;
  pool_.add_copies(step.batch);
  ++steps_;
  return Planned::kStep;
}

void Scheduler::ask_constraint(Sequence& sequence) {
  if (sequence.constraint) constraints_.ask(sequence.constraint, sequence.job.generated());
}

void Scheduler::wait_for_constraints(Step& step) {
  constraints_.start_waiting();
  step.wasted.assign(step.owners.size(), false);
  for (std::size_t output = 0; output < step.owners.size(); ++output) {
    Sequence& sequence = *step.owners[output];
    const int index = step.batch.rows[step.batch.outputs[output]].index;
    if (sequence.ended() || index >= sequence.job.length()) {
      step.wasted[output] = true;
    } else if (sequence.constraint && sequence.job.draws_at(index) && !constraints_.wait(*sequence.constraint)) {
      step.wasted[output] = true;
      sequence.computed = index;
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
    } else if (answer.restriction.finished) {
      reply.finish(FinishReason::kStop);
    } else {
      draw = sequence.job.next_draw(std::move(answer.restriction), tables_);
      draw.slot = sequence.slot;
      sequence.drawing = true;
    }
  } catch (const std::exception&) {
    reply.fail(std::current_exception());
  }
  return !sequence.ended();
}

void Scheduler::prepare_draws(Step& step) {
  step.draws.assign(step.owners.size(), Draw());
  for (std::size_t output = 0; output < step.owners.size(); ++output) {
    if (step.wasted[output]) continue;
    Sequence& sequence = *step.owners[output];
    const int index = step.batch.rows[step.batch.outputs[output]].index;
    if (sequence.job.draws_at(index)) {
      step.wasted[output] = !prepare_draw(sequence, step.draws[output]);
    } else {
      step.draws[output] = sequence.job.report_on(index, tables_);
    }
  }
  retire();
}

void Scheduler::complete(Step& step, std::span<const Sample> samples) {
  for (std::size_t output = 0; output < samples.size(); ++output) {
    Sequence& sequence = *step.owners[output];
    if (step.wasted[output] || sequence.ended()) continue;
    const bool drew = sequence.job.draws_at(sequence.job.first_wanted());
    const int length = sequence.job.length();
    sequence.job.accept(samples[output], tables_.vocabulary);
    if (drew) sequence.drawing = false;
    if (sequence.ended()) {
      if (waiting_.erase(sequence.job.reply().id()) > 0) close(sequence);
    } else if (drew) {
      if (sequence.job.length() <= length) sequence.computed = std::min(sequence.computed, sequence.job.first_wanted());
      ask_constraint(sequence);
    }
  }
  step.owners.clear();
  retire();
}

void Scheduler::fail_started(const std::exception_ptr& failure) {
  for (const auto& sequence : running_) {
    sequence->job.reply().fail(failure);
    sequence->computed = 0;
  }
  retire();
  std::erase_if(waiting_, [&](const auto& entry) {
    if (!entry.second->drawing) return false;
    entry.second->job.reply().fail(failure);
    close(*entry.second);
    return true;
  });
  pool_.clear();
}

void Scheduler::report(EngineStats& stats) const {
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.steps = steps_;
  stats.preemptions = preemptions_;
  pool_.report(stats);
}

}  // namespace trelliq
