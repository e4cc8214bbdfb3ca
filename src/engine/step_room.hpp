#pragma once

#include <memory>

#include "engine/step.hpp"

namespace trelliq {

/// The rows and outputs that are left in the step being planned, and how much of them a sequence takes.
///
/// No part starts or ends inside a span. One that doesn't fit beside the other parts needs a step to itself, which may
/// have more rows than steps usually do. If it has more outputs than a step, it is computed again for the rest.
class StepRoom {
 public:
  struct Limits {
    int rows = 0;
    /// If not 0, every span has a step to itself with at most this many outputs, so its bits are always the same.
    int exact_outputs = 0;
  };

  explicit StepRoom(Limits limits) : limits_(limits), rows_(limits.rows) {}

  /// Begins the next step.
  void clear() { *this = StepRoom(limits_); }
  [[nodiscard]] bool is_full() const { return rows_ == 0 || outputs_ == 0; }
  /// How far the room takes a sequence that could go up to `limit`, which is a boundary.
  [[nodiscard]] int end_for(const Sequence& sequence, int limit) const;
  /// Gives a sequence the rows up to the end_for() this limit. Returns true if it is left at a span that needs a step
  /// to itself.
  bool take(Step& step, const std::shared_ptr<Sequence>& sequence, int limit);

 private:
  Limits limits_;
  int rows_;
  int outputs_ = kMaxOutputs;
};

}  // namespace trelliq
