#pragma once

#include <chrono>
#include <functional>

#include "trelliq/engine.hpp"

namespace trelliq {

constexpr std::chrono::milliseconds kWaitingInterval(50);

/// The next event of a request that hasn't ended, calling `while_waiting` at least ten times a second.
inline Event wait_for_event(Generation& generation, const std::function<void()>& while_waiting) {
  for (bool ready = !while_waiting; !ready; while_waiting()) ready = generation.ready(kWaitingInterval);
  return generation.next().value_or(Event{});
}

}  // namespace trelliq
