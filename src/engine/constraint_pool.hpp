#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "engine/doorbell.hpp"
#include "trelliq/sampling.hpp"

namespace trelliq {

/// Runs callers' constraints on threads of its own, so that the engine's thread never runs a caller's code, not even a
/// destructor. Only the engine's thread uses it.
class ConstraintPool {
 public:
  using Clock = std::chrono::steady_clock;
  /// How long a step waits for its constraints. A request whose answer is later sits out until it comes.
  static constexpr std::chrono::milliseconds kPatience{20};

  struct Call;

  struct Answer {
    Restriction restriction;
    std::exception_ptr failure;
  };

  /// `doorbell` rings at each answer.
  explicit ConstraintPool(std::shared_ptr<Doorbell> doorbell);
  ConstraintPool(const ConstraintPool&) = delete;
  ConstraintPool& operator=(const ConstraintPool&) = delete;
  /// Waits for the calls that are running.
  ~ConstraintPool();

  static std::shared_ptr<Call> open(Constraint constraint);
  /// Starts a call, unless the last one's answer hasn't been taken.
  void ask(const std::shared_ptr<Call>& call, std::span<const TokenId> reply);
  /// Whether it is slow and has no answer yet, so that computing its logits now would likely be in vain.
  [[nodiscard]] bool lags(const Call& call) const;
  bool wait(Call& call, Clock::time_point deadline);
  /// After wait() has returned true.
  Answer take(Call& call);
  void close(std::shared_ptr<Call> call);

 private:
  struct Shared;

  static void work(const std::shared_ptr<Shared>& shared);
  void add_worker();

  std::shared_ptr<Shared> shared_;
  std::vector<std::thread> workers_;
};

}  // namespace trelliq
