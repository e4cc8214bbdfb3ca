#pragma once

#include "support/devices.hpp"
#include "support/files.hpp"
#include "support/programs.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::test {

/// Runs the public API on the fixtures.
class EngineTest : public OnEveryBackend {
 protected:
  void SetUp() override {
    TRELLIQ_NEEDS_FIXTURES();
    OnEveryBackend::SetUp();
  }

  static Model load(const char* name = "llama") { return Model::load(fixtures() / name, {GetParam()}); }

  static Engine start(int context = 512, EngineOptions options = {}) {
    const Model model = load();
    return {model, Cache(model, {context}), options};
  }
};

inline Request request_for(int prompt_tokens, std::optional<int> max_tokens, unsigned seed = 1) {
  return {.prompt = random_tokens(prompt_tokens, 1000, seed),
          .max_tokens = max_tokens,
          .sampling = Sampling{1},
          .seed = seed,
          .ignore_eos = true};
}

inline Event run(Engine& engine, const std::vector<TokenId>& prompt, int max_tokens = 5) {
  Request request = request_for(0, max_tokens);
  request.prompt = prompt;
  request.logprobs = true;
  return engine.submit(request).finish();
}

inline std::vector<TokenId> joined(std::vector<TokenId> first, const std::vector<TokenId>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// To the bit.
inline void expect_same_reply(const Event& actual, const Event& expected) {
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(actual.logprobs, expected.logprobs);
  EXPECT_EQ(actual.top_logprobs, expected.top_logprobs);
  EXPECT_EQ(actual.text, expected.text);
  EXPECT_EQ(actual.finish, expected.finish);
}

/// Runs each request alone, and then all together, twice. Returns the statistics of the engine that ran them together.
inline EngineStats expect_batched_equals_alone(const Model& model, const Cache& cache,
                                               const std::vector<Request>& requests) {
  std::vector<Event> alone;
  alone.reserve(requests.size());
  for (const Request& request : requests) {
    alone.push_back(Engine(model, cache, {.deterministic = true}).submit(request).finish());
  }
  Engine engine(model, cache, {.deterministic = true});
  for (int round = 0; round < 2; ++round) {
    std::vector<Generation> generations = engine.submit(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) expect_same_reply(generations[i].finish(), alone[i]);
  }
  return engine.stats();
}

}  // namespace trelliq::test
