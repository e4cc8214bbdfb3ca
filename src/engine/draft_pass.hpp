#pragma once

#include <array>
#include <vector>

#include "backends/backend.hpp"
#include "engine/step.hpp"

namespace trelliq {

/// Gets a step's drafts from a model: a step of kDraftPass for each depth, each queued behind the one before.
class DraftPass {
 public:
  /// Works out the draws, for a step that has just been planned. Returns false if it needs no drafts from a model.
  bool prepare(const Step& step, SamplerTables& tables);
  /// Writes the drafts into the step's rows. It makes the step's copies first, and takes them out of it.
  void run(Runner& runner, Step& step);

 private:
  struct Request {
    const Step::Part* part;
    Draw draw;
  };

  void write_batch(const Batch& verifying, int depth, Batch& batch) const;
  void collect(Runner& runner, int depth, Batch& verifying) const;

  int drawable_ = 0;
  std::vector<Request> requests_;
  std::array<Batch, 2> batches_;
  std::vector<Draw> draws_;
};

}  // namespace trelliq
