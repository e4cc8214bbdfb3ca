// The one pass of a vision tower.

#include "core/text.hpp"
#include "models/program.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

Program lower_tower(const ModelSpec& model, const Checkpoint& checkpoint, const PixelScaling& /*scaling*/) {
  throw CheckpointError(concat(checkpoint.label, " takes only text: a ", model.architecture, " has no vision tower."));
}

bool has_tower(const ModelSpec& model, const Checkpoint& /*checkpoint*/) { return model.tower != nullptr; }

}  // namespace trelliq
