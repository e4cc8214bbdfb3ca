#pragma once

// What Model::encode takes, and the settings of a model's vision tower.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "trelliq/media.hpp"

namespace trelliq {

/// Whether a load leaves memory free for the tower, which is read when the first picture comes.
enum class Vision : std::uint8_t {
  kAuto,  ///< If one is stored, and fits beside a useful context.
  kOn,    ///< Or else the load fails.
  kOff,
};

struct VisionOptions {
  Vision mode = Vision::kAuto;
  /// Larger pictures are scaled down to this. Unset: the processor's maximum, but no more than half the planned
  /// context, and less if memory is short.
  std::optional<int> max_image_tokens = {};
  /// Host memory for the embeddings of recent pictures. Unset: 2 GiB, or an eighth of what is free if that is less.
  std::optional<std::int64_t> cache_bytes = {};
};

struct VisionStats {
  bool tower_loaded = false;
  std::int64_t encoded_pictures = 0;  ///< Runs of the tower: one for an image, and one for each of a video's frames().
  std::int64_t media_hits = 0;        ///< Images and videos that needed none.
  std::int64_t media_bytes = 0;       ///< What the cache of embeddings holds now.
};

constexpr int kMaxImageSide = 1 << 18;
/// The rate that the processors assume of a video that states none.
constexpr double kAssumedFps = 24;

/// Pixels that the caller keeps for the length of a call.
struct Image {
  int height = 0;
  int width = 0;
  std::span<const std::uint8_t> rgb = {};  ///< [height][width][3]
};

/// A video as its source has it, and how to sample it.
struct Video {
  int frames = 0;
  int height = 0;
  int width = 0;
  std::optional<double> source_fps = {};  ///< Unset: kAssumedFps.
  std::optional<double> fps = {};         ///< Frames to take a second. Unset: as the model's processor does.
  std::optional<int> max_frames = {};     ///< The most to take. Unset: the same.
};

/// Collects the frames that a model wants of a video, at the size that it wants. It is for one thread at a time.
class Clip {
 public:
  Clip(Clip&& other) noexcept;
  Clip& operator=(Clip&& other) noexcept;
  ~Clip();

  /// The numbers of those frames, from 0. None is less than the one before.
  [[nodiscard]] const std::vector<int>& wanted() const;
  /// Takes the next of them, and keeps a resized copy.
  void add(const Image& frame);

  struct State;

 private:
  friend class Model;
  explicit Clip(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

struct EncodeOptions {
  /// The tokens that the context has left. What needs more throws ContextError before any work. Unset: max_context.
  std::optional<int> room = {};
  /// Called on the calling thread before each run of the tower, between its operations on the CPU, and while waiting
  /// for another thread. An exception from it abandons the work. It must not encode.
  std::function<void()> while_waiting = {};
};

/// What a tower is given: resized, rescaled and normalized.
struct PixelValues {
  int frames = 0;
  int height = 0;
  int width = 0;
  std::vector<float> values = {};  ///< [frame][color][y][x]
};

}  // namespace trelliq
