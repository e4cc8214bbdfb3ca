#include "pictures.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace trelliq::python {
namespace {

using Rgb = nb::ndarray<const std::uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

/// Lets one thread end another's encoding, as when a task is cancelled.
struct Interruption {
  std::atomic<bool> requested = false;

  void check() const {
    if (requested) throw Error("The request was cancelled.");
  }
};

Image image_of(const Rgb& rgb) {
  return {static_cast<int>(rgb.shape(0)), static_cast<int>(rgb.shape(1)), {rgb.data(), rgb.size()}};
}

nb::ndarray<nb::numpy, const float> embeddings_of(const Media& media) {
  const std::span<const float> values = media.embeddings();
  const auto tokens = static_cast<std::size_t>(media.tokens());
  const auto parts = static_cast<std::size_t>(media.parts());
  return {values.data(), {tokens, parts, values.size() / tokens / parts}, nb::find(media)};
}

nb::ndarray<nb::numpy, float> as_array(PixelValues pixels) {
  auto values = std::make_unique<std::vector<float>>(std::move(pixels.values));
  const nb::capsule owner(values.get(), [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  const auto size = [](int count) { return static_cast<std::size_t>(count); };
  return {values.release()->data(), {size(pixels.frames), 3, size(pixels.height), size(pixels.width)}, owner};
}

/// Returns `work(model)`, run without the GIL.
template <typename Work>
auto with_model(const EngineHandle& self, const Work& work) {
  return self.run([&](Engine& engine, auto&&) { return work(engine.model()); });
}

/// The same for `work(model, while_waiting)`.
template <typename Work>
Media encoding(const EngineHandle& self, const Interruption& interruption, const Work& work) {
  return self.run([&](Engine& engine, auto&& while_waiting) {
    // Looking for signals takes the GIL, which would slow each of the tower's operations beside a busy thread.
    auto due = std::chrono::steady_clock::now();
    return work(engine.model(), [&] {
      interruption.check();
      if (std::chrono::steady_clock::now() < due) return;
      while_waiting();
      due = std::chrono::steady_clock::now() + kSignalInterval;
    });
  });
}

Media encode_image(const EngineHandle& self, const Rgb& rgb, int room, const Interruption& interruption) {
  return encoding(self, interruption, [&](const Model& model, const std::function<void()>& while_waiting) {
    return model.encode(image_of(rgb), {room, while_waiting});
  });
}

Media encode_clip(const EngineHandle& self, const Clip& clip, int room, const Interruption& interruption) {
  return encoding(self, interruption, [&](const Model& model, const std::function<void()>& while_waiting) {
    return model.encode(clip, {room, while_waiting});
  });
}

Clip start_clip(const EngineHandle& self, const Video& video, int room) {
  return with_model(self, [&](const Model& model) { return model.start_clip(video, {room}); });
}

std::optional<Media> recall_media(const EngineHandle& self, const Media::Id& id) {
  return with_model(self, [&](const Model& model) { return model.recall(id); });
}

std::optional<Media> recall_image(const EngineHandle& self, const Rgb& rgb) {
  return with_model(self, [&](const Model& model) { return model.recall(image_of(rgb)); });
}

std::optional<Media> recall_clip(const EngineHandle& self, const Clip& clip) {
  return with_model(self, [&](const Model& model) { return model.recall(clip); });
}

auto image_pixels(const EngineHandle& self, const Rgb& rgb) {
  return as_array(with_model(self, [&](const Model& model) { return model.pixel_values(image_of(rgb)); }));
}

auto clip_pixels(const EngineHandle& self, const Clip& clip) {
  return as_array(with_model(self, [&](const Model& model) { return model.pixel_values(clip); }));
}

void add_frame(Clip& clip, const Rgb& rgb) {
  const ReleasedGil gil;
  clip.add(image_of(rgb));
}

}  // namespace

void bind_pictures(nb::module_& module) {
  nb::enum_<Vision>(module, "Vision").value("auto", Vision::kAuto).value("on", Vision::kOn).value("off", Vision::kOff);

  nb::class_<VisionOptions>(module, "VisionOptions")
      .def(nb::init<Vision, std::optional<int>, std::optional<std::int64_t>>(), "mode"_a, "max_image_tokens"_a.none(),
           "cache_bytes"_a.none());

  nb::class_<VisionStats>(module, "VisionStats")
      .def_ro("tower_loaded", &VisionStats::tower_loaded)
      .def_ro("encoded_pictures", &VisionStats::encoded_pictures)
      .def_ro("media_hits", &VisionStats::media_hits)
      .def_ro("media_bytes", &VisionStats::media_bytes);

  nb::class_<Video>(module, "Video")
      .def(nb::init<int, int, int, std::optional<double>, std::optional<double>, std::optional<int>>(), "frames"_a,
           "height"_a, "width"_a, "source_fps"_a.none(), "fps"_a.none(), "max_frames"_a.none());

  nb::class_<Clip>(module, "Clip").def_prop_ro("wanted", &Clip::wanted).def("add", &add_frame, "frame"_a);

  nb::class_<Media>(module, "Media")
      .def_prop_ro("tokens", &Media::tokens)
      .def_prop_ro("placeholder", &Media::placeholder)
      .def_prop_ro("frames", &Media::frames)
      .def_prop_ro("rows", &Media::rows)
      .def_prop_ro("columns", &Media::columns)
      .def_prop_ro("seconds",
                   [](const Media& media) { return std::vector(media.seconds().begin(), media.seconds().end()); })
      .def_prop_ro("id", &Media::id)
      .def("embeddings", &embeddings_of);

  nb::class_<Interruption>(module, "Interruption")
      .def(nb::init<>())
      .def("request", [](Interruption& interruption) { interruption.requested = true; })
      .def("check", &Interruption::check);

  module.attr("MAX_IMAGE_SIDE") = kMaxImageSide;
  module.attr("ASSUMED_FPS") = kAssumedFps;
}

void bind_encoding(nb::class_<EngineHandle>& handle) {
  handle.def("encode_image", &encode_image, "rgb"_a, "room"_a, "interruption"_a)
      .def("start_clip", &start_clip, "video"_a, "room"_a)
      .def("encode_clip", &encode_clip, "clip"_a, "room"_a, "interruption"_a)
      .def("recall", &recall_media, "media_id"_a)
      .def("recall_image", &recall_image, "rgb"_a)
      .def("recall_clip", &recall_clip, "clip"_a)
      .def("image_pixels", &image_pixels, "rgb"_a)
      .def("clip_pixels", &clip_pixels, "clip"_a);
}

}  // namespace trelliq::python
