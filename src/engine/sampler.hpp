#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/draw.hpp"
#include "checkpoint/vocabulary.hpp"
#include "engine/sampler_settings.hpp"

namespace trelliq {

/// What all of an engine's samplers share.
struct SamplerTables {
  SamplerTables(const Vocabulary& tokenizer, int width, std::span<const TokenId> eos_tokens);

  const Vocabulary& vocabulary;
  int vocab_size;
  int drawable;  ///< Rows of the head beyond the tokenizer are padding, whose logits could win.
  std::vector<std::uint32_t> xtc_spared;
  std::vector<int> places;  ///< Scratch: each token's place in the list being made; -1 between lists.
};

/// Turns one request's settings and history into the steps of its next draw.
///
/// It reads the history afresh each time, so a rewind needs no undoing. That is 4 bytes a token, beside the kilobytes
/// that attention reads for each.
class Sampler {
 public:
  explicit Sampler(SamplerSettings settings);

  /// Adds the draw's steps and sets its choice. They point into this sampler until the next call.
  void prepare(Draw& draw, std::span<const TokenId> history, SamplerTables& tables);
  void record(const Sample& sample);
  /// Goes back to a reply of this length.
  void rewind(int length);

 private:
  /// Adaptive-p's running mean of the chosen tokens' probabilities.
  struct Average {
    float sum;
    float weight;
  };

  /// What one step of a draw points to.
  struct Table {
    std::vector<Edit> edits;
    std::vector<std::uint32_t> spared;
  };
  class StepWriter;

  [[nodiscard]] bool adapts() const;

  SamplerSettings settings_;
  std::vector<Table> tables_;      // One a step.
  std::vector<Edit> largest_;      // Scratch: the largest weight of each token in a penalty's window,
  std::vector<Edit> sums_;         // and the sum of its weights.
  std::vector<Average> averages_;  // Before each token of the reply, and the next.
};

}  // namespace trelliq
