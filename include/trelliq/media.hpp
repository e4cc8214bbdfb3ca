#pragma once

#include <memory>
#include <utility>

namespace trelliq {

/// An image or a video as a model's tower has encoded it. Copies share it.
class Media {
 public:
  /// One for each placeholder in a prompt.
  [[nodiscard]] int tokens() const;

  struct State;
  explicit Media(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace trelliq
