// Whole models against transformers in float32 on the decoded weights, and the backends against each other.

#include <algorithm>
#include <iostream>

#include "backends/cuda/cuda_backend.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/text.hpp"
#include "support/devices.hpp"
#include "support/files.hpp"
#include "support/programs.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::test {
namespace {

constexpr double kMedianKl = 2e-5;
constexpr double kLargestKl = 1e-3;
constexpr float kNearTie = 0.02F;

Vector row_of(const std::vector<float>& values, std::ptrdiff_t row, std::ptrdiff_t width) {
  return {values.begin() + row * width, values.begin() + (row + 1) * width};
}

void expect_conforming(Vector divergences, const std::string& what) {
  for (const double divergence : divergences) ASSERT_LT(divergence, kLargestKl) << what;
  std::ranges::sort(divergences);
  EXPECT_LT(divergences[divergences.size() / 2], kMedianKl) << what;
  std::cout << what << ": KL median " << divergences[divergences.size() / 2] << ", maximum " << divergences.back()
            << '\n';
}

class Conformance : public OnEveryBackend {
 protected:
  static void check(const std::string& name) {
    const TensorMap reference = read_safetensors(fixtures() / name / "reference.safetensors");
    const Model model = Model::load(fixtures() / name, {GetParam()});
    for (const int chunk : {1000, 1}) {
      Engine engine(model, Cache(model), {chunk});
      const std::vector<float> logits = engine.logits(reference.at("input_ids").values<TokenId>());
      const std::vector<float> expected = reference.at("logits").floats();
      Vector divergences;
      for (const int position : reference.at("positions").values<int>()) {
        divergences.push_back(kl_divergence(row_of(expected, std::ssize(divergences), reference.at("logits").shape[1]),
                                            row_of(logits, position, model.info().vocab_size)));
      }
      expect_conforming(divergences, name + (chunk == 1 ? ", token by token" : ", as a prompt"));

      std::vector<TokenId> greedy = reference.at("greedy_ids").values<TokenId>();
      const std::vector<float> margins = reference.at("greedy_margins").floats();
      greedy.resize(std::ranges::find_if(margins, [](float margin) { return margin < kNearTie; }) - margins.begin());
      const Request request = {.prompt = reference.at("prompt_ids").values<TokenId>(),
                               .max_tokens = greedy.size(),
                               .sampling = Sampling{0},
                               .ignore_eos = true};
      EXPECT_EQ(engine.submit(request).finish().tokens, greedy);
    }
  }
};

TEST_P(Conformance, Fixtures) {
  TRELLIQ_NEEDS_FIXTURES();
  for (const char* name : {"llama", "qwen2", "qwen3"}) check(name);
}

TRELLIQ_ON_EVERY_BACKEND(Conformance);

TEST(FullSize, GpuAndCpuAgree) {
  if (!cuda::has_gpu()) GTEST_SKIP() << "There is no GPU.";
  constexpr int kTokens = 160;
  for (const char* codebook : {"mul1", "mcg"}) {
    const SyntheticModel shape = {"llama-8b", 4, codebook, 2};
    const Model on_cpu = Model::synthesize(shape, {{"cpu"}});
    const int vocab_size = on_cpu.info().vocab_size;
    const std::vector<TokenId> tokens = random_tokens(kTokens, vocab_size, 3);
    const std::vector<float> expected = Engine(on_cpu, Cache(on_cpu, {kTokens})).logits(tokens);
    for (const char* kernels : {"auto", "portable"}) {
      const Model on_gpu = Model::synthesize(shape, {{"cuda", kernels}});
      for (const int chunk : {1, 4, 32, kTokens}) {
        const std::vector<float> actual = Engine(on_gpu, Cache(on_gpu, {kTokens}), {chunk}).logits(tokens);
        Vector divergences;
        for (int row = 0; row < kTokens; row += 5) {
          divergences.push_back(kl_divergence(row_of(expected, row, vocab_size), row_of(actual, row, vocab_size)));
        }
        expect_conforming(divergences, concat(codebook, ", ", kernels, " kernels, ", chunk, " rows a step"));
      }
    }
  }
}

}  // namespace
}  // namespace trelliq::test
