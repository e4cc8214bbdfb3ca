#pragma once

#include <memory>

#include "backends/backend.hpp"
#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

std::int64_t encoder_bytes(const Program& tower, const Gpu& gpu, int max_patches);

std::unique_ptr<Encoder> load_encoder(const Program& tower, const Gpu& gpu, int max_patches);

}  // namespace trelliq::cuda
