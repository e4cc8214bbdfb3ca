#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "trelliq/sampling.hpp"

namespace trelliq {

/// An image or a video as a model's tower has encoded it. Copies share it, and it may outlive the model.
/// Only a model with the same tower takes it.
class Media {
 public:
  using Id = std::array<std::uint64_t, 2>;

  /// One for each placeholder in a prompt. They run [frame][row][column].
  [[nodiscard]] int tokens() const;
  [[nodiscard]] TokenId placeholder() const;
  /// 1 for an image. In a video, each stands for the sampled frames that the tower takes together.
  [[nodiscard]] int frames() const;
  [[nodiscard]] int rows() const;
  [[nodiscard]] int columns() const;
  /// The time of each frame. Empty for an image.
  [[nodiscard]] std::span<const double> seconds() const;
  /// [token][part][hidden_size]. Part 0 is the token's embedding, and any others are added after the first layers.
  [[nodiscard]] std::span<const float> embeddings() const;
  [[nodiscard]] int parts() const;
  /// Equal for equal content on one loaded model. It means nothing to another process.
  [[nodiscard]] Id id() const;

  struct State;
  explicit Media(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace trelliq
