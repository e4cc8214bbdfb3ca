#include "trelliq/media.hpp"

#include "api/state.hpp"
#include "engine/media_state.hpp"

namespace trelliq {

int Media::tokens() const { return state_->tokens(); }

TokenId Media::placeholder() const { return state_->placeholder; }

int Media::frames() const { return state_->frames; }

int Media::rows() const { return state_->rows; }

int Media::columns() const { return state_->columns; }

std::span<const double> Media::seconds() const { return state_->frame_seconds; }

std::span<const float> Media::embeddings() const {
  return {state_->values.data<const float>(), static_cast<std::size_t>(tokens()) * state_->shape.floats()};
}

int Media::parts() const { return state_->shape.parts; }

Media::Id Media::id() const { return state_->digest; }

std::int64_t Model::State::unloaded_tower_bytes() const { return 0; }

}  // namespace trelliq
