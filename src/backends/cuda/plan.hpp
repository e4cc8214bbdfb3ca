#pragma once

#include <variant>
#include <vector>

#include "backends/cuda/device_program.hpp"
#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

using Stage = std::variant<StoreStage, RotationStage, ProductStage, AttentionStage>;

/// A program fused into stages, for steps of up to `rows` rows.
struct Plan {
  int rows = 0;
  bool streamed = false;  ///< Whether the step kernel runs it, or the tiled kernels.
  std::vector<Stage> stages;
  SampleStage sampling = {};
  std::int64_t working_bytes = 0;
};

struct PlanTarget {
  const DeviceProgram& weights;
  const Gpu& gpu;
  std::byte* cache;
  PageOptions pages;
  std::byte* working;
};

/// The plans that together serve any step of up to `max_rows` rows, smallest first. They share the working memory.
std::vector<Plan> make_plans(const PlanTarget& target, int max_rows);

}  // namespace trelliq::cuda
