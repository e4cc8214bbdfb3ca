#pragma once

#include "backends/cache_format.hpp"
#include "checkpoint/checkpoint.hpp"
#include "models/program.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

ModelInfo describe(const Checkpoint& checkpoint, const ModelSpec& spec, const Program& program, CacheFormat cache);

}  // namespace trelliq
