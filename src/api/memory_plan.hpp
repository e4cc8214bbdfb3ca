#pragma once

#include "api/state.hpp"

namespace trelliq {

/// The tokens to hold: those wanted, or else as much of the model's context as fits. Throws OutOfMemoryError, with the
/// numbers, unless it fits beside an engine's working memory and, if they aren't loaded yet, the weights and
/// `loading_bytes`.
int plan_tokens(const Model::State& model, const CacheOptions& options, std::int64_t loading_bytes = 0);

/// The pages of the host tier. Throws OutOfMemoryError if the host hasn't the memory that was asked for.
int plan_host_pages(const Model::State& model, const CacheOptions& cache);

}  // namespace trelliq
