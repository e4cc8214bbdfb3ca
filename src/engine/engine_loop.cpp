#include "engine/engine_loop.hpp"

#include <limits>
#include <utility>

namespace trelliq {

EngineLoop::EngineLoop(std::unique_ptr<Runner> runner, Scheduler::Options options, SamplerTables tables)
    : runner_(std::move(runner)),
      scheduler_(std::move(options), std::move(tables), constraints_),
      thread_([this] { run(); }) {}

EngineLoop::~EngineLoop() {
  stopping_ = true;
  doorbell_->ring();
  thread_.join();
}

std::vector<std::shared_ptr<Mailbox>> EngineLoop::add(std::vector<JobSettings> jobs) {
  std::vector<std::shared_ptr<Mailbox>> mailboxes;
  mailboxes.reserve(jobs.size());
  const JobId first_id = ConstraintPool::on_worker() ? std::numeric_limits<JobId>::min() : 0;
  {
    const std::scoped_lock lock(arriving_);
    for (JobSettings& job : jobs) {
      arrivals_.emplace_back(std::move(job),
                             mailboxes.emplace_back(std::make_shared<Mailbox>(doorbell_, first_id + next_id_++)));
    }
  }
  doorbell_->ring();
  return mailboxes;
}

EngineStats EngineLoop::stats() const {
  const std::scoped_lock lock(scheduling_);
  EngineStats stats = {.scheduling_seconds = scheduling_time_.count()};
  scheduler_.report(stats);
  const std::scoped_lock arrivals(arriving_);
  stats.waiting += static_cast<int>(arrivals_.size());
  return stats;
}

template <class Work>
void EngineLoop::schedule(const Work& work) {
  const std::scoped_lock lock(scheduling_);
  const auto start = std::chrono::steady_clock::now();
  work();
  scheduling_time_ += std::chrono::steady_clock::now() - start;
}

void EngineLoop::run() {
  for (bool busy = false; !stopping_;) {
    try {
      take_arrivals(/*sleep=*/!busy);
      busy = advance();
    } catch (...) {
      abandon_queued();
      schedule([this] { scheduler_.fail_started(std::current_exception()); });
      busy = true;
    }
  }
  take_arrivals(/*sleep=*/false);
  schedule([this] { scheduler_.cancel_all(); });
  abandon_queued();
}

void EngineLoop::take_arrivals(bool sleep) {
  // In this order, every job that is cancelled has arrived.
  const std::vector<JobId> cancelled = doorbell_->answer(sleep);
  schedule([&] {
    std::unique_lock lock(arriving_);
    std::vector<Job> arrivals = std::exchange(arrivals_, {});
    lock.unlock();
    for (Job& job : arrivals) scheduler_.add(std::move(job));
    for (const JobId id : cancelled) scheduler_.cancel(id);
  });
}

bool EngineLoop::advance() {
  const bool was_queued = queued_ != nullptr;
  bool drafts = false;
  if (was_queued) schedule([&] { drafts = scheduler_.expects_drafts(); });
  if (drafts) complete_queued();

  Step& step = steps_[queued_ == steps_.data() ? 1 : 0];
  using enum Scheduler::Planned;
  Scheduler::Planned planned = kNothing;
  schedule([&] {
    planned = scheduler_.plan(step, /*may_draft=*/queued_ == nullptr);
    drafts = step.depth > 0 && draft_pass_.prepare(step, scheduler_.tables());
  });
  if (drafts) draft_pass_.run(*runner_, step);
  if (planned == kStep) runner_->submit(step.batch);
  complete_queued();
  if (planned != kStep) return was_queued || planned == kTryAgain;

  draw(step);
  if (runner_->queues() && step.depth == 0) return true;
  while (complete_queued()) draw(step);
  return true;
}

void EngineLoop::draw(Step& step) {
  scheduler_.wait_for_constraints(step);
  schedule([&] { scheduler_.prepare_draws(step); });
  runner_->draw(step.draws);
  queued_ = &step;
}

bool EngineLoop::complete_queued() {
  if (queued_ == nullptr) return false;
  Step& step = *std::exchange(queued_, nullptr);
  const std::span<const Sample> samples = runner_->collect();
  bool again = false;
  schedule([&] { again = scheduler_.complete(step, samples); });
  return again;
}

void EngineLoop::abandon_queued() {
  try {
    if (std::exchange(queued_, nullptr) != nullptr) runner_->collect();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its jobs are ended by the caller.
  }
}

}  // namespace trelliq
