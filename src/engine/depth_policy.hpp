#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/batch.hpp"
#include "trelliq/engine.hpp"

namespace trelliq {

static_assert(kMaxDrafts < kRewindTokens);

/// How likely a request's next draft is to be accepted, if those before it are.
class Acceptance {
 public:
  [[nodiscard]] double estimate() const { return (accepted_ + 0.6 * kPriorWeight) / (tried_ + kPriorWeight); }
  void count(bool accepted);
  /// After a token that had no draft. Old failures fade, so drafting is tried again when the text may have changed.
  void fade();

 private:
  static constexpr double kPriorWeight = 2;
  double accepted_ = 0;
  double tried_ = 0;
};

/// Chooses the depth that should give the most tokens a second, from each request's acceptance and the time that steps
/// of each depth have taken under a like load. Depth never changes a reply, so it may depend on timing.
class DepthPolicy {
 public:
  /// A sequence of the step.
  struct Offer {
    int most = 0;
    double acceptance = 0;
    int depth = 0;  ///< The result.
  };

  /// With `insists`, a lone request drafts for as long as enough is accepted, whatever plain steps cost.
  DepthPolicy(int max_depth, bool insists) : max_depth_(max_depth), insists_(insists) {}

  /// Sets depths that add up to at most `spare_rows`, and returns the largest.
  int choose(std::span<Offer> offers, int spare_rows);
  /// The same, giving each offer all that there is room for.
  int fill(std::span<Offer> offers, int spare_rows) { return deal(offers, spare_rows, kMaxDrafts, 0).depth; }
  void record(int sequences, int depth, double seconds);

 private:
  /// The latest times. The least of them counts, since whatever disturbs a step slows it.
  struct Cost {
    std::array<double, 3> seconds = {};
    int samples = 0;

    [[nodiscard]] double least() const;
  };

  /// What is known for numbers of sequences within a factor of two. Costs drift with the sequences' lengths, so now and
  /// then each depth in turn is tried for a few steps.
  struct Load {
    std::array<Cost, kMaxDrafts + 1> costs = {};
    int trial_depth = 0;
    int trial_steps = 0;  // Left.
    int gap = 16;         // Between trials.
    int since_trial = 0;
  };

  struct Deal {
    int depth;
    double tokens;
  };

  Deal deal(std::span<Offer> offers, int spare_rows, int depth, double least_chance);
  Load& load_of(int sequences);

  int max_depth_;
  bool insists_;
  std::array<Load, 8> loads_ = {};
  std::vector<Offer*> ranked_;
};

}  // namespace trelliq
