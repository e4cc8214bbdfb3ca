#include "trelliq/media.hpp"

#include "api/state.hpp"
#include "engine/media_state.hpp"
#include "media/tower.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

Tower& tower_of(const Model::State& model) {
  if (!model.tower) throw ArgumentError(model.info.no_images_reason);
  return *model.tower;
}

}  // namespace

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

Clip::Clip(std::unique_ptr<State> state) : state_(std::move(state)) {}
Clip::Clip(Clip&& other) noexcept = default;
Clip& Clip::operator=(Clip&& other) noexcept = default;
Clip::~Clip() = default;

const std::vector<int>& Clip::wanted() const { return state_->plan.frames; }

void Clip::add(const Image& frame) { state_->add(frame); }

Media Model::encode(const Image& image, const EncodeOptions& options) const {
  return tower_of(*state_).encode(image, options.room.value_or(info().max_context), options.while_waiting);
}

Clip Model::sample(const Video& video, std::optional<int> room) const {
  return Clip(std::make_unique<Clip::State>(tower_of(*state_).sample(video, room.value_or(info().max_context))));
}

Media Model::encode(const Clip& clip, const std::function<void()>& while_waiting) const {
  return tower_of(*state_).encode(*clip.state_, while_waiting);
}

std::optional<Media> Model::recall(const Media::Id& id) const { return tower_of(*state_).recall(id); }

PixelValues Model::pixel_values(const Image& image) const { return tower_of(*state_).pixel_values(image); }

PixelValues Model::pixel_values(const Clip& clip) const { return tower_of(*state_).pixel_values(*clip.state_); }

int Model::max_image_tokens() const { return state_->tower ? state_->tower->max_tokens() : 0; }

VisionStats Model::vision_stats() const { return state_->tower ? state_->tower->stats() : VisionStats{}; }

std::int64_t Model::State::unloaded_tower_bytes() const { return tower ? tower->unloaded_bytes() : 0; }

}  // namespace trelliq
