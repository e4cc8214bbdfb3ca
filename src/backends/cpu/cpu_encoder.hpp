#pragma once

#include <memory>

#include "backends/cpu/cpu_runner.hpp"

namespace trelliq::cpu {

/// What an encoder takes beside its weights.
std::int64_t encoding_bytes(const Program& tower, int max_patches, int threads);

std::unique_ptr<Encoder> make_encoder(LoadedProgram tower, int max_patches);

}  // namespace trelliq::cpu
