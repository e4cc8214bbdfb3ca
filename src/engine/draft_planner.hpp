#pragma once

#include <chrono>
#include <climits>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/depth_policy.hpp"
#include "engine/step.hpp"

namespace trelliq {

struct DraftSettings {
  enum class Source : std::uint8_t { kNone, kNgram, kModel };

  Source source = Source::kNone;
  int max_depth = 0;
  bool adaptive = true;
  bool insists = false;         ///< As for DepthPolicy.
  int context = INT_MAX;        ///< The drafter's.
  std::vector<int> bands = {};  ///< As in Footprint.
};

/// Decides which sequences of a step get drafts, and how many. A row must have the bits that it would have had without
/// them, so they stay within the step's band, and never join a prompt.
class DraftPlanner {
 public:
  DraftPlanner(DraftSettings settings, int max_rows, bool keeps_state);

  /// Whether the step after the one under way is likely to have drafts, which must wait for that one's tokens.
  bool expects_drafts(std::span<const std::shared_ptr<Sequence>> running);
  /// Gives drafts, and pages for them, to the parts of a step. No other step may be under way.
  void plan(Step& step, PagePool& pages);
  /// Learns how long a step took that has just been completed.
  void record(const Step& step);
  /// The room that a step should leave in a slot's log, for the drafter to write ahead in.
  [[nodiscard]] int log_room() const;

 private:
  [[nodiscard]] int most_drafts(const Sequence& sequence, Step::Part& part) const;
  int choose(bool fixed);

  DraftSettings settings_;
  int max_rows_;
  bool keeps_state_;
  DepthPolicy policy_;
  std::vector<DepthPolicy::Offer> offers_;
  std::chrono::steady_clock::time_point completed_at_;
};

}  // namespace trelliq
