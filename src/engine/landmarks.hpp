#pragma once

// The places at which a later prompt is likely to part from a job's.

#include <optional>
#include <span>
#include <vector>

#include "engine/job.hpp"
#include "engine/window_pages.hpp"

namespace trelliq {

struct MessageBounds {
  int after_first;  ///< For other chats with this system prompt.
  int before_last;  ///< For an edit.
};

/// None unless there are two messages or more.
std::optional<MessageBounds> find_messages(std::span<const TokenId> prompt, std::span<const TokenId> end_tokens);

/// Where a job's windows are worth keeping, beside its end. `forks` are where other sequences part from it.
std::vector<WindowPages::Landmark> window_landmarks(const Job& job, std::span<const int> forks,
                                                    std::span<const TokenId> end_tokens);

}  // namespace trelliq
