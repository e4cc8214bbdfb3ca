#pragma once

#include <vector>

#include "backends/grid.hpp"
#include "models/spec.hpp"
#include "trelliq/token_rows.hpp"

namespace trelliq::quantize {

/// Sequences of tokens, one after another. A model's activations on them are a Grid with a row for each token.
struct Text {
  Text() = default;
  explicit Text(const TokenRows& sequences);

  void add(std::span<const TokenId> row);
  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] int longest_row() const;
  [[nodiscard]] std::span<const TokenId> of(Range row) const { return std::span(tokens).subspan(row.first, row.count); }
  /// Throws ArgumentError unless the model can read it. `what` names it, as in "The calibration text".
  void check(const char* what, const ModelSpec& model) const;

  std::vector<TokenId> tokens;
  std::vector<Range> rows;
};

/// Whole rows of a text, and where they lie in it.
struct Passage {
  Text text;
  Range place;
};

/// Enough for a product over them to run at full speed, and few enough for the widest activations to stay small.
constexpr int kPassageTokens = 2048;

/// Each but the last has at least this many tokens.
std::vector<Passage> passages_of(const Text& text, int tokens);

}  // namespace trelliq::quantize
