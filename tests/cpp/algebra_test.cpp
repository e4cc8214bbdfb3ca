#include <algorithm>
#include <cmath>

#include "core/half.hpp"
#include "core/text.hpp"
#include "quantize/rates.hpp"
#include "support/files.hpp"
#include "support/grids.hpp"

namespace trelliq::test {
namespace {

using exl3::kRing;
using exl3::kStates;

class Algebras : public InWorkshop {
 protected:
  std::vector<std::uint16_t> search(int half_bits, std::span<const float> targets) {
    std::vector<std::uint16_t> states(targets.size());
    shop().algebra().search(half_bits, targets, states);
    return states;
  }
};
TRELLIQ_ON_EVERY_BACKEND(Algebras);

class Searches : public Algebras {};
TRELLIQ_ON_EACH_DEVICE(Searches);

double element_of(const Operand& operand, int row, int column) {
  return operand.turned ? operand.stored[column][row] : operand.stored[row][column];
}

TEST_P(Algebras, ProductsMatchTheirDefinition) {
  struct Case {
    int rows, columns, depth;
  };
  // A GPU takes the last two itself, and the last in several parts.
  for (const auto [rows, columns, depth] :
       {Case{1, 1, 1}, {13, 35, 7}, {16, 16, 500}, {401, 390, 200}, {130, 131, 4200}}) {
    if (depth > 4096 && GetParam().device == "cpu") continue;
    for (int form = 0; form < 4; ++form) {
      SCOPED_TRACE(concat(rows, " by ", columns, " by ", depth, ", form ", form));
      // Each is part of a wider grid.
      const auto part = [](const Grid& grid, bool turn) {
        const ConstGridView view = grid.view().with_columns({1, grid.columns() - 3});
        return turn ? turned(view) : Operand(view);
      };
      const Grid a = form % 2 == 1 ? normal_grid(depth, rows + 3, 1) : normal_grid(rows, depth + 3, 1);
      const Grid b = form / 2 == 1 ? normal_grid(columns, depth + 3, 2) : normal_grid(depth, columns + 3, 2);
      const Grid before = normal_grid(rows, columns + 2, 3);
      Grid out = before;
      const DenseProduct product = {out.view().with_columns({1, columns}), part(a, form % 2 == 1),
                                    part(b, form / 2 == 1), -0.5F, form == 1};
      shop().multiply(product);
      for (int row = 0; row < rows; ++row) {
        ASSERT_EQ(out[row].front(), before[row].front());
        ASSERT_EQ(out[row].back(), before[row].back());
        // Some of each row, and so some of each column.
        for (int column = row % 13; column < (product.lower ? std::min(row + 1, columns) : columns); column += 13) {
          double sum = 0;
          for (int term = 0; term < depth; ++term)
            sum += element_of(product.a, row, term) * element_of(product.b, term, column);
          ASSERT_NEAR(product.out[row][column], before[row][column + 1] - sum / 2, 1e-5 * std::sqrt(depth))
              << row << ", " << column;
        }
      }
    }
  }
}

TEST_P(Algebras, ProductsHaveTheSameBitsOnAnyNumberOfThreads) {
  const Grid a = normal_grid(200, 210, 1);
  Grid alone(200, 200);
  Grid shared(200, 200);
  backend().make_algebra(1)->multiply({alone, a, turned(a)});
  backend().make_algebra(3)->multiply({shared, a, turned(a)});
  EXPECT_TRUE(std::ranges::equal(alone.values(), shared.values()));
  EXPECT_THAT([&] { shop().multiply({alone, a, a}); }, throws_with<Error>("200 by 210"));
}

/// What a reader of the packed states gets, in the ring's order.
std::vector<float> ring_weights(int half_bits, std::span<const std::uint16_t> states) {
  const exl3::Format format = {.half_bits = half_bits};
  std::vector<std::uint32_t> words(format.tile_words());
  exl3::pack_tile(format, states, words);
  const auto tile = exl3::decode_tile(format, words);
  std::vector<float> weights;
  for (int position = 0; position < kRing; ++position) {
    const auto [input, output] = exl3::place_of(position);
    weights.push_back(half_to_float(tile.at(input * exl3::kTile + output)));
  }
  return weights;
}

TEST_P(Algebras, ASearchFindsAPlantedRingAtEveryRate) {
  for (const int half_bits : {2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16}) {
    std::vector<std::uint16_t> noise(kRing);
    for (std::uint64_t seed = std::uint64_t{1000} * half_bits; std::uint16_t& bits : noise) bits = mix_bits(seed++);
    const std::vector<float> planted = ring_weights(half_bits, noise);
    EXPECT_EQ(ring_weights(half_bits, search(half_bits, planted)), planted) << half_bits / 2.0 << " bits";
  }
}

/// The least squared error of any ring of states that ends as `last` does.
double least_ring_error(int half_bits, std::span<const float> targets, std::uint16_t last) {
  const exl3::Format format = {.half_bits = half_bits};
  const std::span weights = exl3::mul1_weights();
  const int closing = last % (kStates >> format.bits_at(0));
  std::vector<double> costs(kStates, HUGE_VAL);
  costs[closing] = 0;
  for (int position = 0; position < kRing; ++position) {
    const int bits = format.bits_at(position);
    std::vector<double> next(kStates >> format.bits_at(position + 1), HUGE_VAL);
    for (std::size_t state = 0; state < kStates; ++state) {
      const double error = weights[state] - targets[position];
      double& best = next[state & (next.size() - 1)];
      best = std::min(best, costs[state >> bits] + error * error);
    }
    costs = std::move(next);
  }
  return costs[closing];
}

double error_of(std::span<const float> targets, std::span<const std::uint16_t> states) {
  double sum = 0;
  for (std::size_t i = 0; i < targets.size(); ++i) sum += std::pow(targets[i] - exl3::mul1_weights()[states[i]], 2);
  return sum;
}

TEST_P(Algebras, ASearchMatchesAPlainViterbi) {
  const Grid targets = normal_grid(1, kRing, 4);
  const std::vector<std::uint16_t> states = search(7, targets.values());
  const double least = least_ring_error(7, targets.values(), states.back());
  // A GPU's costs are fp16.
  EXPECT_NEAR(error_of(targets.values(), states), least, least * (GetParam().device == "cpu" ? 1e-5 : 5e-3));
}

TEST_P(Searches, StatesAreThoseOfTheirRingWhateverTheTargets) {
  Grid targets = normal_grid(3, kRing, 5);
  for (float& value : targets[0]) value *= 1e25F;
  std::ranges::fill(targets[1], NAN);
  for (const int half_bits : {5, 16}) {
    const std::vector<std::uint16_t> states = search(half_bits, targets.values());
    for (int ring = 0; ring < targets.rows(); ++ring) {
      const std::span own = std::span(states).subspan(ring * kRing, kRing);
      const std::vector<float> read = ring_weights(half_bits, own);
      for (int position = 0; position < kRing; ++position)
        ASSERT_EQ(read[position], exl3::mul1_weights()[own[position]]);
    }
  }
  EXPECT_THAT([&] { search(9, targets.values()); }, throws_with<Error>("4.5 bits"));
}

// ExLlamaV3's figures, from two million values. A ring's error varies by about 6%, so the mean of 144 by 0.5%, and
// benchmarks/trellis_search.cpp is the finer check. So many rings also give some thread blocks of a GPU two.
TEST_P(Searches, GaussiansHaveTheFormatsError) {
  for (const auto& [bits, expected] : {std::pair{3, 0.01743}, {4, 0.00445}}) {
    const float gain = quantize::facts_of(2 * bits).gain;
    Grid targets = normal_grid(144, kRing, 6);
    for (float& value : targets.values()) value *= gain;
    const double error = error_of(targets.values(), search(2 * bits, targets.values())) / sum_of_squares(targets);
    EXPECT_NEAR(error, expected, 0.015 * expected) << bits << " bits";
  }
}

}  // namespace
}  // namespace trelliq::test
