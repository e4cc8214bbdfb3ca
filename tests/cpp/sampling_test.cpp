#include "backends/sampling.hpp"

#include <cmath>

#include "core/text.hpp"
#include "support/devices.hpp"
#include "support/programs.hpp"

namespace trelliq::test {
namespace {

/// A program whose logits are a row of a table.
class Drawer {
 public:
  Drawer(const Backend& backend, const Tensor& table, int drawable)
      : program_(program_of(table)), loaded_(backend, program_, 1, drawable) {}

  /// Draws from row `token`, once for each noise from `first_noise` on.
  std::vector<Sample> draw(TokenId token, const DrawSettings& sampling, int count, int first_noise = 0) {
    Batch batch;
    for (int i = 0; i < count; ++i) {
      batch.rows.push_back({.token = token, .slot = i, .pages = i});
      batch.pages.push_back(0);
      batch.outputs.push_back({i, true, sampling, mix_bits(first_noise + i)});
    }
    return run(batch);
  }

  std::vector<Sample> run(const Batch& batch) {
    loaded_.runner().submit(batch);
    const auto samples = loaded_.runner().collect();
    return {samples.begin(), samples.end()};
  }

 private:
  static Program program_of(const Tensor& table) {
    RandomProgram program;
    return program.ending_in(program.embed(program.add_matrix(plain_matrix(table))));
  }

  Program program_;
  Loaded loaded_;
};

Vector first_logits(const Tensor& table, int count) {
  const std::vector<float> values = table.floats();
  return {values.begin(), values.begin() + count};
}

std::vector<DrawSettings> settings() {
  return {{0},          {1},           {0.6F, 20}, {2, 1},          {5, 3000},          {1.5F, 1 << 30},
          {1, 0, 0.5F}, {3, 50, 0.8F}, {1, 0, 0},  {2, 0, 1, 0.2F}, {4, 40, 0.9F, 0.6F}};
}

std::string label(const DrawSettings& s) {
  return concat("T ", s.temperature, ", k ", s.top_k, ", p ", s.top_p, ", min ", s.min_p);
}

using Sampler = OnEveryBackend;

TEST_P(Sampler, TakesTheBestNoisyScoreAmongTheKeptTokens) {
  for (const int drawable : {5, 1000, 128256}) {
    const Tensor table = RandomProgram().normal({1, drawable + 30}, 3);
    const Vector logits = first_logits(table, drawable);
    const Vector logprobs = log_softmax(logits);
    Drawer drawer(backend(), table, drawable);
    for (const DrawSettings& sampling : settings()) {
      SCOPED_TRACE(concat(drawable, " tokens, ", label(sampling)));
      const Vector probabilities = reference_distribution(logits, sampling);
      const std::vector<Sample> samples = drawer.draw(0, sampling, drawable > 1000 ? 3 : 40);
      for (std::size_t i = 0; i < samples.size(); ++i) {
        const auto score = [&](TokenId token) {
          const auto logit = static_cast<float>(logits.at(token));
          return probabilities[token] > 0 ? draw_score(logit, sampling.temperature, mix_bits(i), token) : -INFINITY;
        };
        float best = -INFINITY;
        for (TokenId token = 0; token < drawable; ++token) best = std::max(best, score(token));
        ASSERT_NEAR(score(samples[i].token), best, 1e-4);
        ASSERT_NEAR(samples[i].logprob, logprobs[samples[i].token], 1e-5);
      }
    }
  }
}

TEST_P(Sampler, FollowsTheDistribution) {
  constexpr int kVocabulary = 150;
  constexpr int kDraws = 30 * kMaxOutputs;
  const Tensor table = RandomProgram().normal({1, kVocabulary}, 2);
  Drawer drawer(backend(), table, kVocabulary);
  for (const DrawSettings& sampling : settings()) {
    SCOPED_TRACE(label(sampling));
    std::vector<int> counts(kVocabulary);
    for (int done = 0; done < kDraws; done += kMaxOutputs) {
      for (const Sample& sample : drawer.draw(0, sampling, kMaxOutputs, done)) ++counts.at(sample.token);
    }
    const Vector probabilities = reference_distribution(first_logits(table, kVocabulary), sampling);
    for (int token = 0; token < kVocabulary; ++token) {
      const double p = probabilities[token];
      // Five deviations, and a little for the long tail of rare tokens.
      EXPECT_NEAR(counts[token], kDraws * p, p == 0 ? 0 : 5 * std::sqrt(kDraws * p * (1 - p)) + 2) << token;
    }
  }
}

TEST_P(Sampler, GreedyTakesTheFirstOfEqualLogits) {
  std::vector<float> logits(9000, -1);
  logits[4200] = logits[4201] = logits[8999] = 2;
  EXPECT_EQ(Drawer(backend(), float_tensor(logits, {1, 9000}), 9000).draw(0, {0}, 1).front().token, 4200);
}

TEST_P(Sampler, ReportsLogitsThatAreNotFinite) {
  std::vector<float> logits(300, 0);
  logits[200] = NAN;
  Drawer drawer(backend(), float_tensor(logits, {1, 300}), 300);
  for (const DrawSettings& sampling : settings()) EXPECT_TRUE(std::isnan(drawer.draw(0, sampling, 1).front().logprob));
}

TEST_P(Sampler, ASlotCarriesItsTokenToTheNextStep) {
  // Token t is followed by t + 1.
  const Tensor table = float_tensor({0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0}, {4, 4});
  Drawer drawer(backend(), table, 4);
  EXPECT_EQ(drawer.run({{{.token = 1, .slot = 5}}, {0}, {{0, true, {0}}}}).front().token, 2);
  EXPECT_EQ(drawer.run({{{.token = kLastDrawn, .slot = 5}}, {0}, {{0, true, {0}}}}).front().token, 3);
}

TRELLIQ_ON_EVERY_BACKEND(Sampler);

}  // namespace
}  // namespace trelliq::test
