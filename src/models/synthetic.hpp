#pragma once

#include "checkpoint/checkpoint.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

/// An EXL3 checkpoint whose tensors are generated as they are read. Any bits are a valid trellis, and speed doesn't
/// depend on the values. A family with an MTP layer gets one too.
Checkpoint synthetic_checkpoint(const SyntheticModel& model);

}  // namespace trelliq
