#include "backends/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/text.hpp"
#include "engine/sampler.hpp"
#include "support/devices.hpp"
#include "support/programs.hpp"
#include "support/reference_sampling.hpp"
#include "trelliq/error.hpp"

namespace trelliq::test {
namespace {

/// A program whose logits are a row of a table.
class Drawer {
 public:
  Drawer(const Backend& backend, const Tensor& table, int drawable)
      : program_(program_of(table)), loaded_(backend, program_, {1}, drawable) {}

  /// Draws from row `token`, once for each noise from `first_noise` on.
  std::vector<Sample> draw(Draw draw, int count = 1, int first_noise = 0, TokenId token = 0) {
    Batch batch;
    std::vector<Draw> draws;
    for (int i = 0; i < count; ++i) {
      batch.rows.push_back({.token = token, .slot = draw.slot, .pages = i});
      batch.pages.push_back(0);
      batch.outputs.push_back(i);
      draw.noise = mix_bits(first_noise + i);
      draws.push_back(draw);
      ++draw.slot;
    }
    loaded_.runner().submit(batch);
    loaded_.runner().draw(draws);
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

Draw draw_of(Choice choice, const std::vector<DrawStep>& steps = {}) {
  Draw draw;
  draw.choice = choice;
  for (const DrawStep& step : steps) draw.steps[draw.step_count++] = step;
  return draw;
}

/// Logits as a model gives them, a few likely tokens above a long tail, and a history that repeats the likely ones.
struct Scene {
  std::vector<TokenId> likely;
  Tensor table;
  Vector logits;
  Vocabulary vocabulary;
  SamplingContext context;

  explicit Scene(int size) {
    std::vector<float> values = RandomProgram().normal({size + 30}, 2).floats();
    const float tail = std::log(static_cast<float>(size)) + 2;
    for (float& value : values) value -= tail - 1;  // Penalties treat negative logits differently.
    for (int i = 0; i < 8; ++i) {
      likely.push_back((i * 5 + 3) % 8 * (size / 8) + i);
      values[likely.back()] = 1.5F - 0.4F * static_cast<float>(i);
    }
    table = float_tensor(values, {1, size + 30});
    values = table.floats();
    logits.assign(values.begin(), values.begin() + size);
    vocabulary.pieces.assign(size, "a");
    vocabulary.pieces[likely[1]] = ".\n";
    context.breakers = context.spared = {likely[1]};
    for (const int rank : {6, 2, 3, 5, 1, 4, 2, 3, 0, 0, 7, 1, 4, 2, 3, 1, 2, 3, 2, 1, 4, 2, 3}) {
      context.history.push_back(likely[rank]);
    }
    context.chosen = {0.9, 0.6};
  }

  [[nodiscard]] std::vector<Sampling> settings() const {
    const std::vector<TokenBias> biases = {{likely[0], -1}, {1, 9}, {likely[3], -INFINITY}, {1, 1}};
    const Sampling all = {.temperature = 1.7F,
                          .top_k = 40,
                          .top_p = 0.97F,
                          .min_p = 0.002F,
                          .typical_p = 0.95F,
                          .repetition_penalty = 1.3F,
                          .presence_penalty = 0.2F,
                          .frequency_penalty = 0.1F,
                          .dry = {0.4F},
                          .xtc = {0.4F, 0.05F},
                          .logit_bias = biases,
                          .banned_tokens = {likely[5]},
                          .order = sampler_names()};
    Sampling backwards = all;
    std::ranges::reverse(backwards.order);
    Sampling greedy = all;
    greedy.temperature = 0;
    using Steps = std::vector<SamplingStep>;
    const Steps repeated = {step::Temperature{2},
                            step::TopK{30},
                            step::RepetitionPenalty{1.5F, 3, 4},
                            step::TopP{0.9F, false},
                            Xtc{0.5F, 0.05F, {{likely[0], likely[2]}}},
                            step::CountPenalty{-0.5F, 0.2F},
                            step::Temperature{0.7F},
                            Dry{0.3F},
                            step::LogitBias{biases},
                            step::RepetitionPenalty{1.2F},
                            step::TypicalP{0.95F},
                            step::MinP{0.01F},
                            Xtc{0.3F, 0.1F},
                            step::TopP{0.95F},
                            step::TopK{6}};
    return {{.temperature = 0},
            {},
            {.temperature = 0.6F, .order = {"temperature"}},
            {.top_k = 5, .order = {"top_k"}},
            {.temperature = 3, .top_k = 3000, .order = {"temperature", "top_k"}},
            {.top_p = 0.7F, .order = {"top_p"}},
            {.top_p = 0, .order = {"top_p"}},
            {.min_p = 0.2F, .order = {"min_p"}},
            {.temperature = 4, .min_p = 0.2F, .order = {"min_p", "temperature"}},
            {.typical_p = 0.4F, .order = {"typical_p"}},
            {.repetition_penalty = 3, .penalty_range = 4, .penalty_decay = 14, .order = {"repetition_penalty"}},
            {.presence_penalty = -1.5F, .penalty_range = 3, .order = {"presence_penalty"}},
            {.frequency_penalty = 0.7F, .penalty_range = 9, .penalty_decay = 9, .order = {"frequency_penalty"}},
            {.dry = {0.8F}, .order = {"dry"}},
            {.dry = {2, 2, 1, 9}, .order = {"dry"}},
            {.xtc = {0.6F, 0.05F}, .order = {"xtc"}},
            {.xtc = {1, 0.05F}, .order = {"xtc"}},
            {.min_p = 0.05F, .adaptive_p = {0.3F, 0.8F}, .order = {"min_p"}},
            {.logit_bias = biases, .order = {"logit_bias"}},
            {.banned_tokens = {likely[0], likely[2]}, .order = {"banned_tokens"}},
            all,
            backwards,
            greedy,
            {.steps = Steps{step::TopP{0.6F, false}}},
            {.steps = Steps{step::TopP{0.01F, false}}},
            {.steps = Steps{step::CountPenalty{1, 1}, step::Temperature{0}, step::LogitBias{biases}}},
            {.adaptive_p = {0.3F, 1}, .steps = Steps{step::TopK{8}}},
            {.steps = repeated}};
  }
};

class Samplers : public OnEveryBackend {
 protected:
  /// A few draws must be exactly the reference's for their noise, and all must follow its distribution.
  void expect_distributions(int size, int draws) {
    const Scene scene(size);
    const Vector logprobs = log_softmax(scene.logits);
    Drawer drawer(backend(), scene.table, size);
    SamplerTables tables(scene.vocabulary, size + 30, {});
    for (int number = 0; const Sampling& sampling : scene.settings()) {
      SCOPED_TRACE(concat("setting ", number++, ": ", join(sampling.order)));
      Sampler sampler(resolve_sampling(sampling, {}, size));
      for (const double probability : scene.context.chosen) {
        Sample earlier;
        earlier.probability = static_cast<float>(probability);
        sampler.record(earlier);
      }
      Draw draw;
      sampler.prepare(draw, scene.context.history, tables);
      const Vector p = reference_distribution(scene.logits, sampling, scene.context);
      std::vector<TokenId> drawn;
      for (int done = 0; done < draws; done += kMaxOutputs) {
        for (const Sample& sample : drawer.draw(draw, std::min(draws - done, kMaxOutputs), done)) {
          ASSERT_GT(p.at(sample.token), 0);
          ASSERT_NEAR(sample.logprob, logprobs[sample.token], 1e-5);
          drawn.push_back(sample.token);
        }
      }
      for (int i = 0; i < (size > 1000 ? 4 : 100); ++i) expect_best_score(p, mix_bits(i), drawn[i]);
      expect_frequencies(p, drawn);
    }
  }

 private:
  static void expect_best_score(const Vector& p, std::uint64_t noise, TokenId drawn) {
    const auto score = [&](TokenId token) {
      return draw_score(static_cast<float>(std::log(p[token])), 1, noise, token);
    };
    float best = -INFINITY;
    for (TokenId token = 0; token < std::ssize(p); ++token) best = p[token] > 0 ? std::max(best, score(token)) : best;
    EXPECT_NEAR(score(drawn), best, 1e-4);
  }

  /// Each likely token is a bin, and the others share eight.
  static void expect_frequencies(const Vector& p, const std::vector<TokenId>& drawn) {
    const auto bin_of = [&](TokenId token) {
      return p[token] > 0.01 ? token : -1 - token * 8 / static_cast<int>(p.size());
    };
    std::map<int, double> shares;
    std::map<int, int> counts;
    for (TokenId token = 0; token < std::ssize(p); ++token) shares[bin_of(token)] += p[token];
    for (const TokenId token : drawn) ++counts[bin_of(token)];
    const auto draws = static_cast<double>(drawn.size());
    for (const auto& [bin, share] : shares) {
      // Four and a half deviations, and a little for the long tail of rare bins.
      EXPECT_NEAR(counts[bin], draws * share, 4.5 * std::sqrt(draws * share * std::abs(1 - share)) + 2) << bin;
    }
  }
};

TEST_P(Samplers, FollowTheReference) { expect_distributions(150, 4000); }

TEST_P(Samplers, FollowTheReferenceInAHugeVocabulary) {
  expect_distributions(250000, GetParam().device == "cpu" ? 100 : 2000);
}

TEST_P(Samplers, ListTheMostLikelyTokens) {
  for (const int size : {40, 250000}) {
    const Scene scene(size);
    const Vector logprobs = log_softmax(scene.logits);
    std::vector<TokenId> ranked(size);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, std::greater(), [&](TokenId token) { return scene.logits[token]; });
    ranked.resize(kMaxTopLogprobs, kNoToken);
    Draw draw = draw_of(Choice::kGiven);
    draw.given = 7;
    draw.top_count = kMaxTopLogprobs;
    const Sample sample = Drawer(backend(), scene.table, size).draw(draw).front();
    EXPECT_NEAR(sample.logprob, logprobs[7], 1e-5);
    for (int place = 0; place < kMaxTopLogprobs; ++place) {
      ASSERT_EQ(sample.top[place].token, ranked[place]);
      if (place >= size) continue;
      EXPECT_NEAR(sample.top[place].logprob, logprobs[ranked[place]], 1e-5);
    }
  }
}

TEST_P(Samplers, DrawOnlyWhatTheMaskAllows) {
  const Scene scene(9000);
  Drawer drawer(backend(), scene.table, 9000);
  const Edit ban = {77, -INFINITY};
  for (Draw draw :
       {draw_of(Choice::kBest), draw_of(Choice::kRandom), draw_of(Choice::kRandom, {{StepKind::kTopK, 0, 20}})}) {
    std::vector<std::uint32_t> allowed(mask_words(9000));
    draw.allowed = allowed.data();
    EXPECT_EQ(drawer.draw(draw).front().token, kNoToken);
    allowed[2] = 1U << 13;
    EXPECT_EQ(drawer.draw(draw).front().token, 77);
    EXPECT_NEAR(drawer.draw(draw).front().logprob, log_softmax(scene.logits)[77], 1e-5);
    draw.steps[draw.step_count++] = {StepKind::kShift, 0, 1, &ban};
    EXPECT_EQ(drawer.draw(draw).front().token, kNoToken);
  }
}

TEST_P(Samplers, TakeAnEditForEveryTokenInEveryDraw) {
  const Scene scene(9000);
  std::vector<Edit> edits(9000);
  for (TokenId token = 0; token < 9000; ++token) edits[token] = {token, token == 4321 ? 0.0F : -100.0F};
  const Draw draw = draw_of(Choice::kRandom, {{StepKind::kShift, 0, 9000, edits.data()}});
  for (const Sample& sample : Drawer(backend(), scene.table, 9000).draw(draw, kMaxOutputs))
    ASSERT_EQ(sample.token, 4321);
}

TEST_P(Samplers, TakeAsManyStepsAndEditsAsAreAllowed) {
  const Scene scene(9000);
  step::LogitBias everything;
  for (TokenId token = 0; token < 9000; ++token) everything.biases.push_back({token, token == 4321 ? 0.0F : -10.0F});
  std::vector<SamplingStep> steps(kMaxEditsPerToken, everything);
  steps.resize(kMaxSamplingSteps, step::MinP{1e-3F});
  SamplerTables tables(scene.vocabulary, 9030, {});
  Sampler sampler(resolve_sampling({.steps = steps}, {}, 9000));
  const Edit of_constraint = {7, 1};
  Draw draw = draw_of(Choice::kNone, {{StepKind::kShift, 0, 1, &of_constraint}});
  sampler.prepare(draw, {}, tables);
  EXPECT_EQ(draw.step_count, kMaxDrawSteps);
  for (const Sample& sample : Drawer(backend(), scene.table, 9000).draw(draw, 3)) EXPECT_EQ(sample.token, 4321);

  steps.back() = Xtc{1};
  EXPECT_THROW(resolve_sampling({.steps = steps}, {}, 9000), ArgumentError);
  steps.assign(kMaxSamplingSteps + 1, step::TopK{5});
  EXPECT_THROW(resolve_sampling({.steps = steps}, {}, 9000), ArgumentError);
  steps.resize(1);
  EXPECT_THROW(resolve_sampling({.top_p = 0.5F, .steps = steps}, {}, 9000), ArgumentError);
  EXPECT_FALSE(resolve_sampling({.steps = steps}, {.temperature = 0}, 9000).greedy);
}

TEST_P(Samplers, AdaptivePReportsTheChosenTokensProbability) {
  const Scene scene(150);
  for (const Sample& sample : Drawer(backend(), scene.table, 150).draw(draw_of(Choice::kAdaptive), 20)) {
    EXPECT_NEAR(std::log(sample.probability), log_softmax(scene.logits)[sample.token], 1e-3);
  }
}

TEST_P(Samplers, GreedyTakesTheFirstOfEqualLogits) {
  std::vector<float> logits(9000, -1);
  logits[4200] = logits[4201] = logits[8999] = 2;
  EXPECT_EQ(Drawer(backend(), float_tensor(logits, {1, 9000}), 9000).draw(draw_of(Choice::kBest)).front().token, 4200);
}

TEST_P(Samplers, ReportLogitsThatAreNotFinite) {
  std::vector<float> logits(300, 0);
  logits[200] = NAN;
  Drawer drawer(backend(), float_tensor(logits, {1, 300}), 300);
  for (const Draw& draw : {draw_of(Choice::kBest), draw_of(Choice::kRandom, {{StepKind::kTopP, 0.5F}})}) {
    EXPECT_TRUE(std::isnan(drawer.draw(draw).front().logprob));
  }
}

TEST_P(Samplers, ASlotCarriesItsTokenToTheNextStep) {
  // Token t is followed by t + 1.
  Drawer drawer(backend(), float_tensor({0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0}, {4, 4}), 4);
  Draw draw = draw_of(Choice::kBest);
  draw.slot = 5;
  EXPECT_EQ(drawer.draw(draw, 1, 0, 1).front().token, 2);
  EXPECT_EQ(drawer.draw(draw, 1, 0, kLastDrawn).front().token, 3);
}

TRELLIQ_ON_EACH_DEVICE(Samplers);

}  // namespace
}  // namespace trelliq::test
