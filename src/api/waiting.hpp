#pragma once

#include <functional>

#include "trelliq/engine.hpp"

namespace trelliq {

/// The next event of a request that hasn't ended, calling `while_waiting` at least ten times a second.
inline Event wait_for_event(Generation& generation, const std::function<void()>& while_waiting) {
  for (bool ready = !while_waiting; !ready; while_waiting()) ready = generation.ready(std::chrono::milliseconds(100));
  return generation.next().value_or(Event{});
}

}  // namespace trelliq
