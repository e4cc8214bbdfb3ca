#pragma once

#include <memory>
#include <string>

#include "backends/backend.hpp"
#include "backends/cpu/kernels.hpp"

namespace trelliq::cpu {

/// The named kernels, or for "auto" the fastest that this processor runs.
const Kernels& choose_kernels(const std::string& name);

std::unique_ptr<Backend> open(const DeviceOptions& options);

}  // namespace trelliq::cpu
