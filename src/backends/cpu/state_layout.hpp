#pragma once

// A slot holds what a sequence keeps apart from its pages, in floats. Whatever is kept for each token lies in a ring,
// at the token's index modulo the ring's length.

#include <cstdint>
#include <vector>

#include "backends/batch.hpp"
#include "backends/cpu/kernels.hpp"
#include "models/program.hpp"

namespace trelliq::cpu {

/// The convolution's inputs before any index that a step may start at.
constexpr int kConvRing = kRewindTokens + kMaxConvWidth - 1;
/// The token before any index that a step may start at, even after a draft has run as far ahead again.
constexpr int kHistoryRing = 2 * kRewindTokens + 1;

/// A delta net's part of a slot: for each value head its folded matrix and then its log, and last the ring of inputs.
struct DeltaLayout {
  DeltaLayout(const DeltaShape& shape, std::int64_t first);

  int padded_values;           ///< A multiple of kDeltaPanel.
  std::int64_t matrix_floats;  ///< As DeltaToken lays it out.
  std::int64_t entry_floats;   ///< A token in the log: its delta, its key and its decay.
  std::int64_t head_floats;
  std::int64_t heads;  ///< Where they start in the slot, as for the next two.
  std::int64_t inputs;
  std::int64_t end;
};

struct StateLayout {
  explicit StateLayout(const Program& program);

  std::vector<DeltaLayout> nets;
  std::vector<std::int64_t> histories;  ///< Where each starts.
  std::int64_t floats = 0;

  [[nodiscard]] std::int64_t bytes() const { return floats * std::int64_t{sizeof(float)}; }
};

}  // namespace trelliq::cpu
