#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "backends/backend.hpp"
#include "checkpoint/vocabulary.hpp"
#include "trelliq/cache.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

class Tower;

// In both, each member may refer to those above it.

struct Model::State {
  struct DraftModel {
    Program program;
    int max_context = 0;
    Footprint footprint = {};
    std::unique_ptr<Weights> weights = {};
  };

  Program program;
  ModelInfo info;
  Vocabulary vocabulary;
  std::unique_ptr<Backend> backend;
  Footprint footprint;
  std::unique_ptr<Weights> weights;
  Drafter drafter = Drafter::kOff;
  bool drafter_was_named = false;
  std::optional<DraftModel> draft_model;
  std::shared_ptr<Tower> tower;  ///< Null if the model takes no pictures.

  /// What the tower will take on the device when the first picture loads it; 0 after that, or without one.
  [[nodiscard]] std::int64_t unloaded_tower_bytes() const;

  // Each of these includes the draft model's.
  [[nodiscard]] std::int64_t total(std::int64_t Footprint::* part) const {
    return footprint.*part + (draft_model ? draft_model->footprint.*part : 0);
  }
  [[nodiscard]] std::int64_t state_bytes() const { return total(&Footprint::state); }
  [[nodiscard]] std::int64_t page_bytes(CacheFormat format, Pool pool = Pool::kWhole) const {
    return backend->page_bytes(program, format, pool) +
           (draft_model ? backend->page_bytes(draft_model->program, format, pool) : 0);
  }
};

struct Cache::State {
  std::shared_ptr<const Model::State> model;
  int context = 0;
  PageOptions pages;
  std::int64_t page_bytes = 0;
  std::int64_t window_page_bytes = 0;
  std::unique_ptr<PageStore> store;
  std::unique_ptr<PageStore> draft_store;
  std::atomic<bool> in_use = false;

  [[nodiscard]] int tokens() const { return pages.pages * kPageTokens; }
};

}  // namespace trelliq
