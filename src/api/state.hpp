#pragma once

#include <atomic>
#include <memory>

#include "backends/backend.hpp"
#include "checkpoint/vocabulary.hpp"
#include "trelliq/cache.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

// In both, each member may refer to those above it.

struct Model::State {
  Program program;
  ModelInfo info;
  Vocabulary vocabulary;
  std::unique_ptr<Backend> backend;
  Footprint footprint;
  std::unique_ptr<Weights> weights;
};

struct Cache::State {
  std::shared_ptr<const Model::State> model;
  int context = 0;
  PageOptions pages;
  std::int64_t page_bytes = 0;
  std::unique_ptr<PageStore> store;
  std::atomic<bool> in_use = false;

  [[nodiscard]] int tokens() const { return pages.pages * kPageTokens; }
};

}  // namespace trelliq
