#pragma once

#include <memory>
#include <optional>

#include "backends/backend.hpp"

namespace trelliq::cuda {

/// Whether there is a GPU and a driver for this build to use.
bool has_gpu();

/// With `multiprocessors` set, it plans for no more than that many, which lets a large card test a small one's plans.
std::unique_ptr<Backend> open(int index, const DeviceOptions& options, std::optional<int> multiprocessors = {});

}  // namespace trelliq::cuda
