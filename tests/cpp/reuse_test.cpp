#include "support/engines.hpp"

namespace trelliq::test {
namespace {

using Reuse = EngineTest;

TEST_P(Reuse, APromptSkipsTheLongestPrefixThatWasComputed) {
  Engine engine = start(2048);
  const std::vector<TokenId> prompt = random_tokens(150, 1000, 1);
  const Event first = run(engine, prompt);
  EXPECT_EQ(first.usage.cached_tokens, 0);
  EXPECT_EQ(run(engine, joined(joined(prompt, first.tokens), {1, 2, 3})).usage.cached_tokens, 154);
  EXPECT_EQ(run(engine, prompt).usage.cached_tokens, 149);
  for (const int shared : {0, 9, 64, 100}) {
    std::vector<TokenId> edited = prompt;
    edited[shared] ^= 1;
    EXPECT_EQ(run(engine, edited).usage.cached_tokens, shared);
  }
  EXPECT_EQ(engine.stats().used_pages, 0);
}

TEST_P(Reuse, RequestsThatArriveTogetherComputeTheirSystemPromptOnce) {
  Engine engine = start();
  std::vector<Request> requests(6, request_for(200, 3));
  for (int i = 0; i < 6; ++i) requests[i].prompt.push_back(i);
  std::vector<Generation> generations = engine.submit(requests);
  for (int i = 1; i < 6; ++i) EXPECT_GE(generations[i].finish().usage.cached_tokens, 192);
}

TEST_P(Reuse, EvictedPagesComeBackFromTheHost) {
  const Model model = load();
  for (const char* type : {"f16", "k8v5"}) {
    const std::int64_t page = Cache(model, {64, type}).bytes();
    for (const int host_pages : {0, 8}) {
      Engine engine(model, Cache(model, {256, type, host_pages * page}), {.deterministic = true});
      const Event first = run(engine, random_tokens(200, 1000, 1));
      run(engine, random_tokens(250, 1000, 2));
      const Event again = run(engine, random_tokens(200, 1000, 1));
      EXPECT_EQ(again.usage.cached_tokens, host_pages > 0 ? 199 : 0);
      EXPECT_EQ(again.logprobs, first.logprobs);
      for (unsigned seed = 3; seed < 7; ++seed) run(engine, random_tokens(250, 1000, seed), 1);
      EXPECT_EQ(engine.stats().used_host_pages, host_pages);
      EXPECT_EQ(run(engine, random_tokens(200, 1000, 1)).usage.cached_tokens, 0);
    }
  }
}

TEST_P(Reuse, DeterministicRepliesHaveTheSameBitsAloneBatchedOrResumed) {
  const Model model = load();
  std::vector<Request> requests;
  for (int i = 0; i < 7; ++i) {
    requests.push_back(request_for(20 + 19 * i, 70, i % 3));
    requests.back().top_logprobs = 3;
  }
  for (const char* type : {"f16", "fp8"}) {
    const Cache cache(model, {320, type});
    EXPECT_GT(expect_batched_equals_alone(model, cache, requests).preemptions, 0);
  }
}

TEST_P(Reuse, ByDefaultResumedLogitsConform) {
  Engine engine = start();
  const std::vector<TokenId> tokens = random_tokens(200, 1000, 1);
  const std::vector<float> fresh = engine.logits(tokens);
  Cursor cursor(engine);
  Vector divergences;
  for (int length = 200; length > 0; length -= 3) {
    const std::vector<float> row = cursor.logits(std::span(tokens).first(length));
    EXPECT_EQ(cursor.cached_tokens(), length - 1);
    const auto expected = fresh.begin() + (length - 1) * 1000;
    divergences.push_back(kl_divergence({expected, expected + 1000}, {row.begin(), row.end()}));
  }
  std::ranges::sort(divergences);
  EXPECT_LT(divergences[divergences.size() / 2], 2e-5);
  EXPECT_LT(divergences.back(), 1e-3);
}

TEST_P(Reuse, ACursorFollowsASequenceThatGrowsShrinksAndForks) {
  Engine engine = start(512, {.deterministic = true});
  Engine other = start(512, {.deterministic = true});
  Cursor cursor(engine);
  std::vector<TokenId> tokens;
  for (const auto& [kept, added] : {std::pair(0, 70), {70, 1}, {71, 0}, {30, 0}, {20, 130}, {128, 2}, {0, 1}}) {
    tokens.resize(kept);
    tokens = joined(tokens, random_tokens(added, 1000, kept + added));
    const std::vector<float> rows = cursor.new_logits(tokens);
    ASSERT_EQ(rows.size(), std::max(added, 1) * 1000);
    EXPECT_EQ(cursor.cached_tokens(), added > 0 ? kept : kept - 1);
    const std::vector<float> expected = other.logits(tokens);
    EXPECT_TRUE(std::equal(rows.rbegin(), rows.rend(), expected.rbegin()));
  }
  EXPECT_THROW(cursor.logits({}), ArgumentError);
}

TRELLIQ_ON_EACH_DEVICE(Reuse);

}  // namespace
}  // namespace trelliq::test
