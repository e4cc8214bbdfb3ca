#pragma once

#include <memory>

#include "backends/algebra.hpp"
#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

std::unique_ptr<Algebra> make_algebra(const Gpu& gpu, int threads);

}  // namespace trelliq::cuda
