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
  /// A step waits for its constraints for as long as the step before it took, within these bounds. A request whose
  /// answer is later sits out until it comes.
  static constexpr Clock::duration kLeastPatience = std::chrono::milliseconds(1);
  static constexpr Clock::duration kMostPatience = std::chrono::milliseconds(20);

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

  /// Whether the caller is a constraint, of any engine.
  static bool on_worker();
  static std::shared_ptr<Call> open(Constraint constraint);
  /// Starts a call, unless the last one's answer hasn't been taken.
  void ask(const std::shared_ptr<Call>& call, std::span<const TokenId> reply);
  /// Whether it is slow and has no answer yet, so that computing its logits now would likely be in vain.
  [[nodiscard]] bool lags(const Call& call) const;
  /// Starts the time that a step's calls to wait() share.
  void start_waiting();
  /// Gives the step as much time again, for its next round of draws.
  void wait_again();
  bool wait(Call& call);
  /// After wait() has returned true.
  Answer take(Call& call);
  void close(std::shared_ptr<Call> call);

 private:
  struct Shared;

  static void work(const std::shared_ptr<Shared>& shared);
  void add_worker();

  std::shared_ptr<Shared> shared_;
  std::vector<std::thread> workers_;
  Clock::time_point step_began_;
  Clock::time_point waiting_since_;
};

}  // namespace trelliq
