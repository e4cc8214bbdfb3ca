#pragma once

#include <span>

#include "trelliq/sampling.hpp"

namespace trelliq {

/// Finds the longest earlier run of the last tokens, the latest if there are several, and guesses that what followed it
/// follows again. Returns how many of `guesses` it wrote: no more than the run has tokens, and none of media.
int guess_from_history(std::span<const TokenId> tokens, std::span<TokenId> guesses);

}  // namespace trelliq
