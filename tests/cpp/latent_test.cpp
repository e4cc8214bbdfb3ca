// Latent attention, and the indexer that chooses its keys.

#include "core/text.hpp"
#include "support/op_test.hpp"

namespace trelliq::test {
namespace {

constexpr LatentShape kSmallLatent = {3, 40, 24, 16, 20, 0.2F};

/// Its inputs are halves and its rotations are none, so that no rounding can change a choice. Many scores tie.
BufferId add_indexer(RandomProgram& program, IndexShape shape) {
  const auto whole_numbers = [&](int width) {
    std::vector<float> values = program.normal({RandomProgram::kTokens, width}, 2).floats();
    for (float& value : values) value = std::round(value) / 2;
    return program.input_of(values);
  };
  RopeSpec still = plain_rope(2);
  still.frequencies = still.long_frequencies = {0, 0};
  still.amplitude = 1;
  return program.choose_keys({whole_numbers(shape.heads * shape.head_dim), whole_numbers(shape.head_dim),
                              whole_numbers(shape.heads), program.rotations(still), Pairing::kAdjacent, shape, 0, 0});
}

Program latent_program(LatentShape shape, Pairing pairing = Pairing::kAdjacent,
                       std::optional<IndexShape> indexer = {}) {
  RandomProgram program;
  op::LatentAttention attention{};
  attention.shape = shape;
  attention.pairing = pairing;
  attention.growth = {0.3F, 16};
  attention.q = program.input(shape.heads * shape.query_dim());
  attention.latent = program.input(shape.cached_dim());
  if (indexer) attention.chosen = add_indexer(program, *indexer);
  return program.ending_in(program.random_latent_attention(attention));
}

class Latents : public OpTest {
 protected:
  Latents() {
    if (on_cpu()) steps_ = {{1, 1}, {3, 6}, {1, 1000}};
  }
};

TEST_P(Latents, InEveryShape) {
  expect_matches(latent_program({11, 72, 8, 4, 130, 0.3F}, Pairing::kHalves), kAttention, 70);
  expect_matches(latent_program({1, kMaxLatentRank, 192, kMaxLatentRopeDim, 64, 0.05F}), kAttention, 12);
}

TEST_P(Latents, InSmallCaches) {
  for (const char* type : {"fp8", "k6v2"}) {
    SCOPED_TRACE(type);
    expect_matches(latent_program({2, 48, 16, 16, 16, 0.2F}), kAttention, 70, CacheFormat::parse(type));
  }
}

TEST_P(Latents, AnIndexerChoosesTheBestKeysAndTheEarlierInATie) {
  for (const IndexShape shape : {IndexShape{2, 8, 5}, {5, 40, 70}}) {
    RandomProgram program;
    expect_matches(program.ending_in(add_indexer(program, shape)), 1e-12, 160);
  }
}

TEST_P(Latents, OnlyChosenKeysAreSeen) {
  expect_matches(latent_program(kSmallLatent, Pairing::kAdjacent, {{4, 16, 11}}), kAttention);
}

TEST_P(Latents, OverMoreHeadsAndKeysThanAGpuTakesAtOnce) {
  steps_ = {{1, 4}, {6, 4}, {1, 1000}};
  const int length = on_cpu() ? 12 : 560;
  expect_matches(latent_program({17, 136, 8, 8, 8, 0.2F}), kAttention, length);
  expect_matches(latent_program(kSmallLatent, Pairing::kHalves, {{18, 8, length / 2}}), kAttention, length);
}

TEST_P(Latents, InLongPromptsBesideLoneRows) {
  steps_ = {{3, 270}};
  other_length_ = 1;
  const int length = on_cpu() ? 5 : 410;
  expect_matches(latent_program({5, kMaxLatentRank, 16, 64, 16, 0.1F}), kAttention, length);
  for (const char* type : {"fp8", "k8v8"}) {
    SCOPED_TRACE(type);
    expect_matches(latent_program({3, 280, 16, 16, 16, 0.2F}), kAttention, length, CacheFormat::parse(type));
  }
}

TEST_P(Latents, AnIndexerCutsItsListDownAgainAndAgain) {
  steps_ = {{2, 1000}};
  for (const int kept : {3, 290}) {
    RandomProgram program;
    expect_matches(program.ending_in(add_indexer(program, {2, 8, kept})), 1e-12, on_cpu() ? 300 : 1100);
  }
}

TEST_P(Latents, ARowHasTheSameBitsInAnySteps) {
  expect_same_bits_in_any_steps(latent_program(kSmallLatent, Pairing::kAdjacent, {{4, 16, 11}}), 70);
  expect_same_bits_within_bands(latent_program(kSmallLatent, Pairing::kAdjacent, {{4, 16, 11}}));
}

TEST_P(Latents, OnlyTheLatentIsCached) {
  const Program program = latent_program({4, 64, 32, 32, 32, 1});
  EXPECT_EQ(backend().page_bytes(program, {}, Pool::kWhole), kPageTokens * (64 + 32) * 2);
}

TRELLIQ_OP_TESTS(Latents);

}  // namespace
}  // namespace trelliq::test
