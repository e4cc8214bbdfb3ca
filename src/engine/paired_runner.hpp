#pragma once

#include <memory>

#include "backends/backend.hpp"

namespace trelliq {

struct PairedModel {
  std::unique_ptr<Runner> runner;
  bool keeps_state = false;
  int vocab_size = 0;
  int context = 0;
};

/// Makes a separate model look like the target's own kDraftPass. Their stores must have the same numbers of pages,
/// slots and snapshots. The drafter repeats every main step without outputs, so its cache always matches the target's.
std::unique_ptr<Runner> pair_runners(PairedModel target, PairedModel drafter);

}  // namespace trelliq
