#pragma once

#include <memory>

#include "backends/backend.hpp"

namespace trelliq::cuda {

/// Whether there is a GPU and a driver for this build to use.
bool has_gpu();

std::unique_ptr<Backend> open(int index, const DeviceOptions& options);

}  // namespace trelliq::cuda
