#pragma once

#include <filesystem>

#include "api/state.hpp"

namespace trelliq {

/// The drafter that `options` stand for with this model: never kAuto. Throws ArgumentError if they disagree.
Drafter choose_drafter(const ModelOptions& options, bool has_mtp);

/// Checks a draft model's folder, and that its vocabulary is the target's. It reads no weights.
Model::State::DraftModel prepare_draft_model(const std::filesystem::path& folder, const Model::State& target);

}  // namespace trelliq
