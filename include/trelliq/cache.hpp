#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "trelliq/model.hpp"

namespace trelliq {

struct CacheOptions {
  /// The longest sequence, and the tokens held for all running requests together.
  /// Unset: ModelInfo::max_context, or as much of it as fits.
  std::optional<int> context = {};
};

/// Attention keys and values for one model. It serves one engine at a time; copies share it.
class Cache {
 public:
  explicit Cache(const Model& model, const CacheOptions& options = {});

  [[nodiscard]] int context() const;
  [[nodiscard]] std::int64_t bytes() const;

  struct State;

 private:
  friend class Engine;
  std::shared_ptr<State> state_;
};

}  // namespace trelliq
