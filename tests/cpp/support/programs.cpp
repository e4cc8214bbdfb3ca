#include "support/programs.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/half.hpp"

namespace trelliq::test {

Tensor float_tensor(const std::vector<float>& values, const Shape& shape, DType dtype) {
  if (dtype == DType::kF32) return make_tensor("test", dtype, shape, std::as_bytes(std::span(values)));
  std::vector<std::uint16_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [&](float value) {
    return dtype == DType::kF16 ? float_to_half(value) : std::bit_cast<std::uint32_t>(value) >> 16;
  });
  return make_tensor("test", dtype, shape, std::as_bytes(std::span(bits)));
}

Matrix plain_matrix(const Tensor& weights) {
  return {static_cast<int>(weights.shape[1]), static_cast<int>(weights.shape[0]), weights, std::nullopt, std::nullopt};
}

RopeSpec plain_rope(int pairs) {
  RopeSpec rope;
  for (int pair = 0; pair < pairs; ++pair)
    rope.frequencies.push_back(static_cast<float>(std::pow(1e4, -1.0 * pair / pairs)));
  rope.long_frequencies = rope.frequencies;
  return rope;
}

Tensor RandomProgram::normal(const Shape& shape, float deviation, DType dtype) {
  std::vector<float> values(shape.size() == 1 ? shape[0] : shape[0] * shape[1]);
  std::normal_distribution<float> distribution(0, deviation);
  std::ranges::generate(values, [&] { return distribution(random_); });
  return float_tensor(values, shape, dtype);
}

BufferId RandomProgram::input(int width, float deviation) {
  return embed(add_matrix(plain_matrix(normal({kTokens, width}, deviation))));
}

NormWeights RandomProgram::norm_weights(int width) { return {add_vector(normal({width}, 1, DType::kBF16)), 1e-2F}; }

Matrix RandomProgram::trellis(int inputs, int outputs, exl3::Format format) {
  Matrix matrix;
  matrix.inputs = inputs;
  matrix.outputs = outputs;
  const std::int64_t rows = matrix.padded_inputs() / exl3::kTile;
  const std::int64_t columns = matrix.padded_outputs() / exl3::kTile;
  std::vector<std::uint32_t> words(rows * columns * format.tile_words());
  std::ranges::generate(words, std::ref(random_));
  matrix.weights = make_tensor("test", DType::kI16, {rows, columns, std::int64_t{2} * format.tile_words()},
                               std::as_bytes(std::span(words)));
  const float scale = 1 / std::sqrt(static_cast<float>(inputs));
  matrix.trellis = {format, normal({matrix.padded_inputs()}, scale), normal({matrix.padded_outputs()})};
  return matrix;
}

Program RandomProgram::ending_in(BufferId result) {
  const BufferId selected = select_rows(result);
  return std::move(*this).finish(selected);
}

std::vector<TokenId> random_tokens(int count, int vocab_size, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<TokenId> tokens(count);
  std::ranges::generate(tokens, [&] { return static_cast<TokenId>(random() % vocab_size); });
  return tokens;
}

int random_folding(int folded, int end, std::mt19937& random) {
  const int least = std::max(folded, end - kRewindTokens);
  // Mostly as little as may be, so that the log fills up.
  const auto kind = random() % 8;
  if (kind < 5) return least;
  return kind == 5 ? end : least + static_cast<int>(random() % (end - least + 1));
}

Loaded::Loaded(const Backend& backend, const Program& program, const PageOptions& pages, int drawable)
    : width_(program.result_width()),
      pages_(pages.pages),
      max_rows_(backend.footprint(program).max_rows),
      weights_(backend.load(program, {})),
      store_(weights_->make_pages(pages)),
      runner_(store_->make_runner({max_rows_, drawable > 0 ? drawable : width_})) {}

std::vector<Results> Loaded::step(std::span<const Feed> feeds, int slots, Batch batch) {
  std::vector<Results> results(feeds.size());
  std::vector<Vector*> targets;
  for (std::size_t i = 0; i < feeds.size(); ++i) {
    const Feed& feed = feeds[i];
    const int length = static_cast<int>(feed.tokens.size());
    const int pages = static_cast<int>(batch.pages.size());
    // Interleaved and backwards, so that no kernel can take pages to be in order.
    for (int page = 0; page * kPageTokens < length; ++page)
      batch.pages.push_back(pages_ - 1 - page * slots - feed.pages_of.value_or(feed.slot));
    const int output_every = ceil_div(feed.end - feed.first, kMaxOutputs / static_cast<int>(feeds.size()));
    for (int index = feed.first; index < feed.end; ++index) {
      if ((index - feed.first) % output_every == 0) {
        batch.outputs.push_back(static_cast<int>(batch.rows.size()));
        targets.push_back(&results[i][index]);
      }
      batch.rows.push_back({feed.tokens[index], feed.slot, index, index, length, pages, feed.folded, feed.fold_to,
                            test_down(index), test_across(index)});
    }
  }
  std::vector<float> values(targets.size() * width_, NAN);
  std::vector<Draw> draws(targets.size());
  for (std::size_t i = 0; i < draws.size(); ++i) draws[i].values = &values[i * width_];
  runner_->submit(batch);
  runner_->draw(draws);
  runner_->collect();
  for (std::size_t i = 0; i < draws.size(); ++i) targets[i]->assign(draws[i].values, draws[i].values + width_);
  return results;
}

std::vector<Results> Loaded::run(const std::vector<std::vector<TokenId>>& sequences, int rows) {
  const int count = static_cast<int>(sequences.size());
  rows = std::min(rows, max_rows_ / count);
  std::vector<Results> results(count);
  std::vector<int> folded(count);
  for (int first = 0;; first += rows) {
    std::vector<Feed> feeds;
    for (int slot = 0; slot < count; ++slot) {
      const int end = std::min(first + rows, static_cast<int>(sequences[slot].size()));
      if (end <= first) continue;
      const int fold_to = random_folding(folded[slot], end, random_);
      feeds.push_back({sequences[slot], first, end, std::exchange(folded[slot], fold_to), fold_to, slot});
    }
    if (feeds.empty()) return results;
    std::vector<Results> more = step(feeds, count);
    for (std::size_t i = 0; i < feeds.size(); ++i) results[feeds[i].slot].merge(more[i]);
  }
}

}  // namespace trelliq::test
