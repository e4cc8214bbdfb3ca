#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "trelliq/model.hpp"
#include "trelliq/progress.hpp"
#include "trelliq/token_rows.hpp"

namespace trelliq {

/// KL(reference || model) in nats, over every position of the text.
struct Divergence {
  double mean = 0;
  double median = 0;
  double percentile_99 = 0;
  double top1_agreement = 0;  ///< The share of positions at which both find the same token the most likely.
};

struct Score {
  double bits_per_weight = 0;  ///< As in ModelInfo.
  std::int64_t file_bytes = 0;
  double perplexity = 0;                      ///< Of each token but a row's first.
  std::optional<Divergence> divergence = {};  ///< If there is a reference, and this isn't it.
};

struct Evaluation {
  std::int64_t tokens = 0;
  std::optional<Score> reference = {};
  std::vector<Score> models = {};
};

struct EvaluateOptions {
  std::filesystem::path reference = {};  ///< The source, or another quantization, with the same vocabulary.
  DeviceOptions device = {};
  OnProgress progress = {};
};

/// Runs each model a layer at a time, so none needs to fit in memory. `text` is called once, after the folders have
/// been checked.
Evaluation evaluate(const std::vector<std::filesystem::path>& models, const std::function<TokenRows()>& text,
                    const EvaluateOptions& options = {});

}  // namespace trelliq
