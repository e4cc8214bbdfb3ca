#include "support/programs.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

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

Loaded::Loaded(const Backend& backend, const Program& program, const PageOptions& pages, int drawable)
    : width_(program.result_width()),
      pages_(pages.pages),
      max_rows_(backend.footprint(program).max_rows),
      weights_(backend.load(program, {})),
      store_(weights_->make_pages(pages)),
      runner_(store_->make_runner({max_rows_, drawable > 0 ? drawable : width_})) {}

std::vector<std::map<int, Vector>> Loaded::run(const std::vector<std::vector<TokenId>>& sequences, int rows) {
  const int count = static_cast<int>(sequences.size());
  rows = std::min(rows, max_rows_ / count);
  const int output_every = ceil_div(rows, kMaxOutputs / count);
  std::vector<std::map<int, Vector>> results(count);
  std::vector<float> values(std::size_t{kMaxOutputs} * width_);
  for (int start = 0;; start += rows) {
    Batch batch;
    std::vector<Draw> draws;
    std::vector<Vector*> targets;
    for (int sequence = 0; sequence < count; ++sequence) {
      const int length = static_cast<int>(sequences[sequence].size());
      const int pages = static_cast<int>(batch.pages.size());
      // Interleaved and backwards, so that no kernel can take pages to be in order.
      for (int page = 0; page * kPageTokens < length; ++page)
        batch.pages.push_back(pages_ - 1 - page * count - sequence);
      for (int index = start; index < std::min(length, start + rows); ++index) {
        if ((index - start) % output_every == 0) {
          batch.outputs.push_back(static_cast<int>(batch.rows.size()));
          draws.emplace_back().values = &values[targets.size() * width_];
          targets.push_back(&results[sequence][index]);
        }
        batch.rows.push_back({sequences[sequence][index], sequence, index, index, length, pages});
      }
    }
    if (batch.rows.empty()) return results;
    std::ranges::fill(values, NAN);
    runner_->submit(batch);
    runner_->draw(draws);
    runner_->collect();
    for (std::size_t i = 0; i < targets.size(); ++i) targets[i]->assign(draws[i].values, draws[i].values + width_);
  }
}

}  // namespace trelliq::test
