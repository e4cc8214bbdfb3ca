#pragma once

#include "api/state.hpp"

namespace trelliq {

struct CachePlan {
  int tokens;
  PageOptions pages;
};

/// The longest window of any layer, the draft model's included; 0 if none has one.
int largest_window(const Model::State& model);

/// The tokens and slots wanted, or else as many as fit, and the host's share. Throws OutOfMemoryError, with the
/// numbers, unless they fit beside an engine's working memory and, if they aren't loaded yet, the weights, the tower
/// and `loading_bytes`. A draft model counts in each.
CachePlan plan_cache(const Model::State& model, const CacheOptions& options, std::int64_t loading_bytes = 0);

}  // namespace trelliq
