// A state shares all but its newest bits with the state before it: their overlap. The search keeps the least cost of
// reaching each overlap. Keeping those costs for every position is cheaper than keeping which way won, and the way back
// then compares only the few states that end in one overlap.

#include "backends/cpu/trellis_search.hpp"

#include <algorithm>

namespace trelliq::cpu {
namespace {

using exl3::kRing;
using exl3::kStates;

constexpr int kMostBits = 8;
/// A kernel reads up to a vector beyond the last cost.
constexpr int kCostPadding = 16;

/// The codebook in the order of TrellisStep::weights.
const float* ordered_weights(int next_bits) {
  static const HostBuffer kTables = [] {
    HostBuffer tables(std::int64_t{kMostBits} * kStates * sizeof(float));
    auto* to = tables.data<float>();
    for (int bits = 1; bits <= kMostBits; ++bits) {
      for (int first = 0; first < kStates >> bits; first += kOverlapsAtOnce) {
        for (int state = first; state < kStates; state += kStates >> bits) {
          for (int i = 0; i < kOverlapsAtOnce; ++i) *to++ = exl3::mul1_weights()[state + i];
        }
      }
    }
    return tables;
  }();
  return kTables.data<float>() + (next_bits - 1) * kStates;
}

}  // namespace

TrellisSearch::TrellisSearch(const Kernels& kernels)
    : kernels_(kernels), costs_(std::int64_t{kRing + 1} * (kStates / 2 + kCostPadding) * sizeof(float)) {
  costs_.prefer_huge_pages();
}

void TrellisSearch::forward(int start) {
  for (int step = 0; step < kRing; ++step) {
    const int position = (start + step) % kRing;
    const int next_bits = format_.bits_at(position + 1);
    kernels_.trellis_step({ordered_weights(next_bits), costs_before(step), costs_before(step + 1), targets_[position],
                           format_.bits_at(position), next_bits});
  }
}

/// Follows the best path that ends in `overlap` for some steps, and returns the overlap before them.
int TrellisSearch::trace_back(int start, int steps, int overlap, std::uint16_t* states) const {
  const std::span weights = exl3::mul1_weights();
  for (int step = kRing - 1; step >= kRing - steps; --step) {
    const int position = (start + step) % kRing;
    const int bits = format_.bits_at(position);
    int best = overlap;
    float least = kUnreachable;
    for (int state = overlap; state < kStates; state += kStates >> format_.bits_at(position + 1)) {
      const float error = weights[state] - targets_[position];
      const float cost = error * error + costs_before(step)[state >> bits];
      if (cost < least) least = cost, best = state;
    }
    states[position] = static_cast<std::uint16_t>(best);
    overlap = best >> bits;
  }
  return overlap;
}

void TrellisSearch::run(exl3::Format format, const float* targets, std::uint16_t* states) {
  format_ = format;
  targets_ = targets;
  const int overlaps = kStates >> format.bits_at(0);  // The most of any position.
  stride_ = overlaps + kCostPadding;

  // A free path from the middle of the ring round to the middle says where to close it. A shorter one costs over 1%.
  std::fill_n(costs_before(0), overlaps, 0.0F);
  forward(kRing / 2);
  const float* ends = costs_before(kRing);
  const auto best_end = static_cast<int>(std::min_element(ends, ends + overlaps) - ends);
  const int closing = trace_back(kRing / 2, kRing / 2, best_end, states);

  std::fill_n(costs_before(0), overlaps, kUnreachable);
  costs_before(0)[closing] = 0;
  forward(0);
  trace_back(0, kRing, closing, states);
}

}  // namespace trelliq::cpu
