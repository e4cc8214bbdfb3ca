#include "trelliq/evaluate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/text.hpp"
#include "quantize/probe.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// Of the shards that are named as usual, if there are any: other files may be a second copy, or no weights at all.
std::int64_t weight_file_bytes(const std::filesystem::path& folder) {
  std::int64_t usual = 0;
  std::int64_t all = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() != ".safetensors") continue;
    const auto bytes = static_cast<std::int64_t>(entry->file_size(error));
    all += bytes;
    if (entry->path().filename().string().starts_with("model")) usual += bytes;
  }
  return usual > 0 ? usual : all;
}

/// A model, and after run_layers() its activations before the head.
struct Contender {
  explicit Contender(const std::filesystem::path& folder)
      : checkpoint(Checkpoint::open(folder)),
        spec(read_model_spec(checkpoint.config)),
        program(lower(spec, checkpoint)),
        segments(quantize::segments_of(program, program.passes[kMainPass])),
        score{inspect(folder).bits_per_weight, weight_file_bytes(folder)} {}

  void run_layers(const quantize::Workshop& shop, const quantize::Text& text) {
    for (const quantize::Segment& segment : std::span(segments).first(segments.size() - 1)) {
      advance(shop, program, segment, text, activations);
      shop.meter.add(1);
    }
  }

  Checkpoint checkpoint;
  ModelSpec spec;
  Program program;
  std::vector<quantize::Segment> segments;
  Score score;
  Grid activations;
};

/// A model's log-probabilities, a few tokens at a time. The head doesn't look at other tokens, so rows don't matter.
class Predictions {
 public:
  Predictions(const quantize::Workshop& shop, const Contender& model, const quantize::Text& text)
      : shop_(shop),
        model_(model),
        text_(text),
        probe_(shop, model.program, model.segments.back(), model.segments.back().output, kMaxOutputs),
        next_logs_(text.size()) {}

  Grid at(Range tokens) {
    quantize::Text part;
    part.add(text_.of(tokens));
    Grid logs = probe_.run(part, model_.activations.view().with_rows(tokens));
    shop_.for_each(tokens.count, [&](int row) {
      const float best = std::ranges::max(logs[row]);
      double total = 0;
      for (float& logit : logs[row]) total += std::exp(logit -= best);
      if (!std::isfinite(total)) {
        throw CheckpointError(model_.checkpoint.label + " gives logits that are not finite. Its weights are damaged.");
      }
      for (const double log_total = std::log(total); float& logit : logs[row])
        logit = static_cast<float>(logit - log_total);
      if (const int next = tokens.first + row + 1; next < text_.size())
        next_logs_[next] = logs[row][text_.tokens[next]];
    });
    return logs;
  }

  /// Once all the tokens were asked for.
  [[nodiscard]] double perplexity() const {
    double total = 0;
    for (const Range row : text_.rows)
      total = std::accumulate(&next_logs_[row.first] + 1, &next_logs_[row.first] + row.count, total);
    return std::exp(-total / static_cast<double>(text_.size() - std::ssize(text_.rows)));
  }

 private:
  const quantize::Workshop& shop_;
  const Contender& model_;
  const quantize::Text& text_;
  quantize::Probe probe_;
  std::vector<float> next_logs_;  // Of each token, after the one before it.
};

Divergence summarize(std::vector<double> divergences, const std::vector<int>& agreements) {
  std::ranges::sort(divergences);
  const auto count = static_cast<double>(divergences.size());
  return {std::accumulate(divergences.begin(), divergences.end(), 0.0) / count, divergences[divergences.size() / 2],
          divergences[divergences.size() * 99 / 100],
          std::accumulate(agreements.begin(), agreements.end(), 0.0) / count};
}

void score_model(const quantize::Workshop& shop, const quantize::Text& text, Contender& model, Contender* reference) {
  model.run_layers(shop, text);
  Predictions own(shop, model, text);
  std::optional<Predictions> expected;
  if (reference != nullptr) expected.emplace(shop, *reference, text);
  std::vector<double> divergences(text.size());
  std::vector<int> agreements(text.size());
  for (int first = 0; first < text.size(); first += kMaxOutputs) {
    const Range tokens = {first, std::min(kMaxOutputs, text.size() - first)};
    const Grid q = own.at(tokens);
    if (!expected) continue;
    const Grid p = expected->at(tokens);
    shop.for_each(tokens.count, [&](int row) {
      double sum = 0;
      for (int i = 0; i < p.columns(); ++i) sum += std::exp(p[row][i]) * double{p[row][i] - q[row][i]};
      divergences[first + row] = std::max(sum, 0.0);
      const auto best = [](std::span<const float> logs) { return std::ranges::max_element(logs) - logs.begin(); };
      agreements[first + row] = best(p[row]) == best(q[row]) ? 1 : 0;
    });
  }
  model.score.perplexity = own.perplexity();
  model.activations = {};
  shop.meter.add(1);
  if (!expected) return;
  reference->score.perplexity = expected->perplexity();
  model.score.divergence = summarize(std::move(divergences), agreements);
}

}  // namespace

Evaluation evaluate(const std::vector<std::filesystem::path>& models, const std::function<TokenRows()>& text,
                    const EvaluateOptions& options) {
  if (models.empty()) throw ArgumentError("There is no model to evaluate. Give at least one.");
  std::vector<Contender> all(models.begin(), models.end());
  Contender* reference = options.reference.empty() ? nullptr : &all.emplace_back(options.reference);
  std::int64_t work = 0;
  for (const Contender& model : all) {
    work += std::ssize(model.segments);
    if (model.spec.vocab_size == all.back().spec.vocab_size) continue;
    throw ArgumentError(concat(model.checkpoint.label, " has a vocabulary of ", model.spec.vocab_size, " tokens, and ",
                               all.back().checkpoint.label, " one of ", all.back().spec.vocab_size,
                               ". Compare versions of one model."));
  }
  const std::unique_ptr<Backend> backend = open_backend(options.device);
  const quantize::Text tokens(text());
  for (const Contender& model : all) tokens.check("The text", model.spec);
  if (tokens.longest_row() < 2) throw ArgumentError("The text has nothing to predict. Give a row of 2 tokens or more.");

  quantize::Meter meter(options.progress);
  const quantize::Workshop shop(*backend, options.device.threads, meter);
  meter.begin("Evaluating", work);
  if (reference != nullptr) reference->run_layers(shop, tokens);
  Evaluation result = {.tokens = tokens.size()};
  for (Contender& model : std::span(all).first(models.size())) {
    score_model(shop, tokens, model, reference);
    result.models.push_back(model.score);
  }
  if (reference != nullptr) result.reference = reference->score;
  meter.end();
  return result;
}

}  // namespace trelliq
