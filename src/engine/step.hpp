#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <memory>
#include <vector>

#include "backends/batch.hpp"
#include "engine/constraint_pool.hpp"
#include "engine/depth_policy.hpp"
#include "engine/job.hpp"
#include "engine/page_pool.hpp"
#include "engine/snapshot_plan.hpp"

namespace trelliq {

/// A job and how far the steps planned so far take it.
struct Sequence {
  Job job;
  std::shared_ptr<ConstraintPool::Call> constraint = {};
  PagePool::Lease lease = {};
  SnapshotPlan snapshots = {};
  Acceptance acceptance = {};
  int slot = 0;          ///< While it runs.
  int computed = 0;      ///< Tokens in the cache. A draft counts once it is accepted. Never inside a span.
  int scored = 0;        ///< Where the outputs have got to, in a span that is to be computed again.
  int folded = 0;        ///< As in Row.
  bool drawing = false;  ///< Whether a token is being drawn that the job hasn't got yet.
  bool started = false;
  int stretched_for = 0;  ///< The least Row::length.

  /// A sequence computes no token from `index` on until it has started again, with other rotations.
  struct Restart {
    int index = INT_MAX;
    PrefixIndex::Id root = {};
  } restart = {};

  [[nodiscard]] bool must_restart() const { return job.length() > restart.index; }

  /// The tokens that it needs in the cache to go on.
  [[nodiscard]] int target() const { return std::min(job.length() + (drawing ? 1 : 0), job.limit()); }
  /// The next token whose logits a step should give.
  [[nodiscard]] int first_output() const { return std::max({computed, scored, job.first_wanted()}); }
  /// Computes a token that is drawn after again, and all of its span.
  void go_back_to(int index) {
    computed = std::min(computed, job.media().boundary(index));
    scored = std::min(index, job.prompt_tokens() - 1);
  }
  [[nodiscard]] bool ended() const { return job.reply().ended(); }
};

struct Step {
  /// One sequence's rows: its tokens from `first` up to `end`, and then its drafts.
  struct Part {
    std::shared_ptr<Sequence> sequence;
    int first = 0;
    int end = 0;
    int first_output = 0;  ///< The tokens from here up to `outputs_end` have outputs.
    int outputs_end = INT_MAX;
    int drafts = 0;
    bool has_guesses = false;  ///< Whether `guesses` has the drafts. If not, a model writes them into the rows.
    std::array<TokenId, kMaxDrafts> guesses = {};
    int row = 0;  ///< Its first, in the batch.
  };

  struct Output {
    Sequence* owner;  ///< Kept alive by its part.
    int round;        ///< 0, or n for the row of the nth draft.
    bool skipped = false;
  };

  Batch batch;
  std::vector<Part> parts;
  std::vector<Output> outputs;
  std::vector<Draw> draws;  ///< For each output.
  /// A draft's logits are drawn from only after the token before it has been drawn and found equal, so draws come in
  /// rounds.
  int round = 0;
  int depth = 0;  ///< The most drafts of any part.
  std::chrono::steady_clock::time_point planned_at;

  [[nodiscard]] const Row& row_of(std::size_t output) const { return batch.rows[batch.outputs[output]]; }
};

}  // namespace trelliq
