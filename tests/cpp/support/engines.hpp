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

}  // namespace trelliq::test
