#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/host_memory.hpp"
#include "models/program.hpp"
#include "trelliq/media.hpp"
#include "trelliq/sampling.hpp"

namespace trelliq {

/// Tells contents apart. It is keyed afresh in each process, so nobody can make two that collide.
using Digest = std::array<std::uint64_t, 2>;

/// Its tokens run [frame][row][column], and fill the placeholders of a prompt in order.
struct Media::State {
  Digest digest = {};  ///< Of everything that the values and the positions depend on.
  TokenId placeholder = 0;
  int frames = 1;
  int rows = 0;
  int columns = 0;
  bool grid_positions = false;  ///< As in VisionSpec.
  bool bidirectional = false;
  /// For each frame, its position on the time axis, from the first. Empty if text comes between the frames, so that
  /// each is placed as an image.
  std::vector<int> frame_positions = {};
  std::vector<double> frame_seconds = {};  ///< Of a video.
  EmbeddingShape shape = {};
  HostBuffer values = {};            ///< fp32 [token][shape.floats()]
  std::optional<Digest> tower = {};  ///< The fingerprint of the one that made it, if one did.

  [[nodiscard]] int tokens() const { return frames * rows * columns; }
};

}  // namespace trelliq
