#pragma once

#include <map>
#include <optional>
#include <vector>

#include "backends/cuda/plan.hpp"
#include "backends/cuda/working_memory.hpp"

namespace trelliq::cuda {

/// A buffer while a plan is made: how to compute it, and the memory that takes.
struct Value {
  Feed feed = {};
  Holds holds = {};
  /// The buffer that the feed computes on its way to a norm.
  std::optional<BufferId> unnormed = {};
  float eps = 0;

  [[nodiscard]] bool normed() const { return feed.norm_weight != nullptr; }
  [[nodiscard]] bool is_stored() const { return feed.kind == FeedKind::kCopy && !feed.selects && !normed(); }
};

/// A Feed that a stage is about to compute, with the norm's factor that the stage leaves to its readers.
struct Started {
  Value value;
  Holds squares;
  int width;

  void defer_norm(Value& result) const;
};

/// The buffers of a plan that are still to be read. They stay Feeds until something needs them stored.
class PlanValues : public WorkingMemory {
 public:
  PlanValues(const Program& program, std::byte* working, Plan& plan)
      : WorkingMemory(working), program_(program), plan_(plan) {}

  Value& operator[](BufferId id) { return values_[id]; }
  /// Drops those whose last read is this operation or an earlier one.
  void forget(const std::vector<int>& last_reads, int operation);
  [[nodiscard]] std::int64_t rows_of(bool selected) const;

  [[nodiscard]] static Value make(const Buffer& buffer, FeedKind kind);
  /// Room for a buffer in `parts` parts.
  Value make_stored(const Buffer& buffer, int parts = 1);
  /// The same for one of the program's, whose place it returns.
  Source define_stored(BufferId id, int parts = 1);
  Started start(BufferId id);
  /// A buffer as a Source, storing it first if need be. `holds` keeps it there.
  Source stored(BufferId id, Holds& holds);

 private:
  const Program& program_;
  Plan& plan_;
  std::map<BufferId, Value> values_;
};

}  // namespace trelliq::cuda
