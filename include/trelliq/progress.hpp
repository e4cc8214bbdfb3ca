#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace trelliq {

struct StageProgress {
  std::string stage;  ///< For people to read, such as "Quantizing".
  /// In units that take about equally long within a stage. A resumed one starts above 0.
  std::int64_t done = 0;
  std::int64_t total = 0;
};

/// Called on the caller's thread, up to ten times a second. An exception from it abandons the work.
using OnProgress = std::function<void(const StageProgress& progress)>;

}  // namespace trelliq
