#pragma once

#include <vector>

#include "backends/cuda/plan.hpp"
#include "backends/cuda/step_schedule.hpp"

namespace trelliq::cuda {

/// A streamed plan divided among the thread blocks, as the bytes that the step kernel reads.
class StepTables {
 public:
  StepTables(const Plan& plan, const Gpu& gpu);

  [[nodiscard]] std::int64_t bytes() const;
  /// Copies the tables to `memory`, which holds bytes().
  StepSchedule upload_to(std::byte* memory, cudaStream_t stream) const;

 private:
  Gpu gpu_;
  std::vector<Span> spans_;
  std::vector<Share> shares_;
  std::vector<StageRecord> stages_;
  int spans_per_warp_ = 0;
};

}  // namespace trelliq::cuda
