#pragma once

// The plain definition of every operation, in doubles.

#include <map>
#include <span>
#include <vector>

#include "backends/cache_format.hpp"
#include "backends/picture.hpp"
#include "models/program.hpp"

namespace trelliq::test {

using Vector = std::vector<double>;
using Rows = std::vector<Vector>;

/// A trellis as [padded inputs][padded outputs].
Rows decode_trellis(const Matrix& matrix);

/// What tests give the token at `index` as Row::down and Row::across.
constexpr int test_down(int index) { return index % 5 * 3; }
constexpr int test_across(int index) { return -(index % 7); }

/// What pictures add to a sequence of tokens.
struct Extras {
  std::map<int, std::vector<float>> embeddings = {};  ///< By their tokens' indices.
  std::map<int, int> spans = {};                      ///< The first index and the count of rows that see each other.
  int shift = 0;                                      ///< A token's position less its index.

  [[nodiscard]] int ahead(int index) const;
};

/// The main pass's result after each token of one sequence.
Rows run_reference(const Program& program, std::span<const TokenId> tokens, CacheFormat cache = {},
                   const Extras& extras = {});

/// Each part of each token's embedding, as an Encoder orders them.
Rows run_reference_tower(const Program& tower, const Picture& picture);

/// The draft pass's result for each of `drafts`, which follow `tokens` one at a time.
Rows run_reference_drafts(const Program& program, std::span<const TokenId> tokens, std::span<const TokenId> drafts);

Vector log_softmax(const Vector& logits);

/// |actual - expected| / |expected|.
double relative_error(const Vector& actual, const Vector& expected);

/// KL(expected || actual), over the tokens that `expected` has.
double kl_divergence(const Vector& expected, Vector actual);

}  // namespace trelliq::test
