#include "engine/constraint_pool.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "backends/batch.hpp"

namespace trelliq {
namespace {

/// More would mostly contend for Python's lock. Others are added when these are held up.
constexpr std::size_t kUsualWorkers = 4;

thread_local bool is_worker = false;

}  // namespace

struct ConstraintPool::Call {
  Constraint constraint;
  std::vector<TokenId> reply = {};
  // Under the pool's mutex.
  std::optional<Answer> answer = {};
  bool asked = false;
  bool busy = false;  // Queued or running.
  bool closed = false;
  bool slow = false;
};

struct ConstraintPool::Shared {
  std::shared_ptr<Doorbell> doorbell;
  std::mutex mutex = {};
  std::condition_variable queued = {};
  std::condition_variable answered = {};
  std::deque<std::shared_ptr<Call>> queue = {};
  Clock::duration patience = kMostPatience;
  std::size_t idle_workers = 0;
  bool stopping = false;
};

ConstraintPool::ConstraintPool(std::shared_ptr<Doorbell> doorbell) : shared_(std::make_shared<Shared>()) {
  shared_->doorbell = std::move(doorbell);
  const std::scoped_lock lock(shared_->mutex);
  add_worker();
}

ConstraintPool::~ConstraintPool() {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->queued.notify_all();
  for (std::thread& worker : workers_) {
    // A constraint may hold the last reference to its engine.
    if (worker.get_id() == std::this_thread::get_id()) worker.detach();
    if (worker.joinable()) worker.join();
  }
}

void ConstraintPool::work(const std::shared_ptr<Shared>& shared) {
  is_worker = true;
  for (std::unique_lock lock(shared->mutex);;) {
    shared->queued.wait(lock, [&] { return shared->stopping || !shared->queue.empty(); });
    if (shared->queue.empty()) return;
    const std::shared_ptr<Call> call = std::move(shared->queue.front());
    shared->queue.pop_front();
    --shared->idle_workers;
    if (!call->closed) {
      lock.unlock();
      const Clock::time_point start = Clock::now();
      Answer answer;
      try {
        answer.restriction = call->constraint(call->reply);
      } catch (...) {
        answer.failure = std::current_exception();
      }
      lock.lock();
      call->slow = Clock::now() - start > shared->patience * 3 / 4;
      call->answer = std::move(answer);
      call->busy = false;
      shared->answered.notify_one();
      shared->doorbell->ring();
    }
    if (call->closed) {
      lock.unlock();
      call->constraint = nullptr;
      lock.lock();
    }
    ++shared->idle_workers;
  }
}

/// With the mutex held.
void ConstraintPool::add_worker() {
  workers_.emplace_back(work, shared_);
  ++shared_->idle_workers;
}

bool ConstraintPool::on_worker() { return is_worker; }

std::shared_ptr<ConstraintPool::Call> ConstraintPool::open(Constraint constraint) {
  return std::make_shared<Call>(Call{std::move(constraint)});
}

void ConstraintPool::ask(const std::shared_ptr<Call>& call, std::span<const TokenId> reply) {
  const std::scoped_lock lock(shared_->mutex);
  if (call->asked) return;
  // No step waits for a slow call, so nothing would notice if it were stuck behind others.
  const std::size_t most = call->slow ? kMaxOutputs : kUsualWorkers;
  if (shared_->queue.size() >= shared_->idle_workers && workers_.size() < most) add_worker();
  call->reply.assign(reply.begin(), reply.end());
  shared_->queue.push_back(call);
  call->asked = call->busy = true;
  shared_->queued.notify_one();
}

bool ConstraintPool::lags(const Call& call) const {
  const std::scoped_lock lock(shared_->mutex);
  return call.slow && !call.answer;
}

void ConstraintPool::start_waiting() {
  const Clock::time_point before = std::exchange(step_began_, Clock::now());
  waiting_since_ = step_began_;
  const std::scoped_lock lock(shared_->mutex);
  shared_->patience = std::clamp(step_began_ - before, kLeastPatience, kMostPatience);
}

void ConstraintPool::wait_again() { waiting_since_ = Clock::now(); }

bool ConstraintPool::wait(Call& call) {
  std::unique_lock lock(shared_->mutex);
  const Clock::time_point deadline = waiting_since_ + shared_->patience;
  if (shared_->answered.wait_until(lock, deadline, [&] { return call.answer.has_value(); })) return true;
  call.slow = true;
  if (shared_->queue.size() > shared_->idle_workers && workers_.size() < kMaxOutputs) add_worker();
  return false;
}

ConstraintPool::Answer ConstraintPool::take(Call& call) {
  const std::scoped_lock lock(shared_->mutex);
  call.asked = false;
  return std::exchange(call.answer, std::nullopt).value();
}

void ConstraintPool::close(std::shared_ptr<Call> call) {
  const std::scoped_lock lock(shared_->mutex);
  call->closed = true;
  if (call->busy) return;
  shared_->queue.push_back(std::move(call));
  shared_->queued.notify_one();
}

}  // namespace trelliq
