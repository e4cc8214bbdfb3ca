#include "engine/engine_loop.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace trelliq {

EngineLoop::EngineLoop(std::unique_ptr<Runner> runner, Scheduler::Limits limits, const Vocabulary& vocabulary)
    : steps_(runner->depth()), runner_(std::move(runner)), scheduler_(limits), vocabulary_(vocabulary), thread_([this] {
        run();
      }) {}

EngineLoop::~EngineLoop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void EngineLoop::add(std::vector<Job> jobs) {
  {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(jobs, std::back_inserter(arrivals_));
  }
  wake_.notify_one();
}

void EngineLoop::run() {
  while (take_arrivals()) {
    try {
      if (any_cancelled_->exchange(false)) scheduler_.cancel(/*all=*/false);
      advance();
    } catch (...) {
      scheduler_.fail_started(std::current_exception());
      abandon_steps();
    }
  }
  scheduler_.cancel(/*all=*/true);
  abandon_steps();
}

bool EngineLoop::take_arrivals() {
  std::unique_lock lock(mutex_);
  if (scheduler_.idle() && submitted_ == collected_)
    wake_.wait(lock, [this] { return stopping_ || !arrivals_.empty(); });
  for (Job& job : arrivals_) scheduler_.add(std::move(job));
  arrivals_.clear();
  return !stopping_;
}

void EngineLoop::advance() {
  Scheduler::Step& next = steps_[submitted_ % steps_.size()];
  if (scheduler_.plan(next)) {
    runner_->submit(next.batch);
    if (++submitted_ - collected_ < steps_.size()) return;
  }
  if (submitted_ == collected_) return;
  Scheduler::Step& oldest = steps_[collected_++ % steps_.size()];
  scheduler_.complete(oldest, runner_->collect(), vocabulary_);
}

void EngineLoop::abandon_steps() {
  for (; collected_ < submitted_; ++collected_) {
    try {
      runner_->collect();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): their jobs have been told already.
    }
  }
}

}  // namespace trelliq
