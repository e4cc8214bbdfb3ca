#include "engine/depth_policy.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace trelliq {
namespace {

/// A draft that is less likely than this to be reached and accepted doesn't get a row.
constexpr double kLeastChance = 0.15;
/// The second plain step in a row is the first to be queued ahead.
constexpr int kTrialSteps = 2;
constexpr int kLongestGap = 128;

}  // namespace

void Acceptance::count(bool accepted) {
  constexpr double kKept = 0.97;
  accepted_ = kKept * accepted_ + (accepted ? 1 : 0);
  tried_ = kKept * tried_ + 1;
}

void Acceptance::fade() {
  constexpr double kKept = 0.99;
  accepted_ *= kKept;
  tried_ *= kKept;
}

double DepthPolicy::Cost::least() const {
  return std::ranges::min(std::span(seconds).first(std::min<std::size_t>(samples, seconds.size())));
}

DepthPolicy::Load& DepthPolicy::load_of(int sequences) {
  return loads_.at(std::bit_width(static_cast<unsigned>(sequences)) - 1);
}

/// Deals out first drafts, then second ones and so on, each time to the likeliest first.
DepthPolicy::Deal DepthPolicy::deal(std::span<Offer> offers, int spare_rows, int depth, double least_chance) {
  ranked_.clear();
  for (Offer& offer : offers) {
    offer.depth = 0;
    ranked_.push_back(&offer);
  }
  std::ranges::sort(ranked_, std::greater(), &Offer::acceptance);
  Deal dealt = {0, static_cast<double>(offers.size())};
  for (int level = 1; level <= depth; ++level) {
    for (Offer* offer : ranked_) {
      const double chance = std::pow(offer->acceptance, level);
      if (spare_rows <= 0 || offer->most < level || chance < least_chance) continue;
      --spare_rows;
      offer->depth = dealt.depth = level;
      dealt.tokens += chance;
    }
  }
  return dealt;
}

int DepthPolicy::choose(std::span<Offer> offers, int spare_rows) {
  const Load& load = load_of(static_cast<int>(offers.size()));
  const int least = insists_ && offers.size() == 1 ? 1 : 0;
  if (load.trial_steps > 0) return deal(offers, spare_rows, std::max(load.trial_depth, least), kLeastChance).depth;
  int best = 0;
  double best_rate = 0;
  for (int depth = least; depth <= max_depth_; ++depth) {
    const Deal dealt = deal(offers, spare_rows, depth, kLeastChance);
    if (dealt.depth < depth) break;
    const Cost& cost = load.costs.at(depth);
    // A reply's first step is often slowed by a snapshot, and all depths are judged against plain ones.
    if (cost.samples < (depth == 0 ? std::ssize(cost.seconds) : 1)) return depth;
    if (const double rate = dealt.tokens / cost.least(); rate > best_rate) {
      best = depth;
      best_rate = rate;
    }
  }
  return deal(offers, spare_rows, best, kLeastChance).depth;
}

void DepthPolicy::record(int sequences, int depth, double seconds) {
  Load& load = load_of(sequences);
  Cost& cost = load.costs.at(depth);
  std::shift_right(cost.seconds.begin(), cost.seconds.end(), 1);
  cost.seconds.front() = seconds;
  cost.samples = std::min(cost.samples + 1, static_cast<int>(cost.seconds.size()));
  if (load.trial_steps > 0) {
    --load.trial_steps;
  } else if (++load.since_trial >= load.gap) {
    load.trial_depth = (load.trial_depth + 1) % (max_depth_ + 1);
    load.trial_steps = kTrialSteps;
    load.since_trial = 0;
    // Every depth has a second chance soon, as a first step may have been slow for being the first.
    if (load.trial_depth == 0) load.gap = std::min(4 * load.gap, kLongestGap);
  }
}

}  // namespace trelliq
