#pragma once

#include <optional>

#include "api/state.hpp"

namespace trelliq {

/// The context to use: `wanted`, or else as much of the model's as fits. Throws OutOfMemoryError, with the numbers,
/// unless it fits beside an engine's working memory and, if they aren't loaded yet, the weights and `loading_bytes`.
int plan_context(const Model::State& model, std::optional<int> wanted, std::int64_t loading_bytes = 0);

}  // namespace trelliq
