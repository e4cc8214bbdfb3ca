// Whole models against transformers in float32 on the decoded weights, and the backends against each other.

#include <algorithm>
#include <cmath>
#include <iostream>

#include "backends/cuda/cuda_backend.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/text.hpp"
#include "support/engines.hpp"

namespace trelliq::test {
namespace {

constexpr double kMedianKl = 2e-5;
constexpr double kLargestKl = 1e-3;
constexpr float kNearTie = 0.02F;

Vector row_of(const std::vector<float>& values, std::ptrdiff_t row, std::ptrdiff_t width) {
  return {values.begin() + row * width, values.begin() + (row + 1) * width};
}

/// With experts, up to 6 positions in 64 may exceed the maximum, since routes that nearly tie can flip.
void expect_conforming(Vector divergences, bool experts, const std::string& what) {
  for (const double divergence : divergences) ASSERT_TRUE(std::isfinite(divergence)) << what;
  std::ranges::sort(divergences);
  const auto beyond = std::ranges::count_if(divergences, [](double divergence) { return divergence >= kLargestKl; });
  EXPECT_LE(beyond, experts ? std::ssize(divergences) * 6 / 64 : 0) << what;
  EXPECT_LT(divergences[divergences.size() / 2], kMedianKl) << what;
  std::cout << what << ": KL median " << divergences[divergences.size() / 2] << ", maximum " << divergences.back()
            << (beyond > 0 ? concat(", ", beyond, " beyond the limit") : "") << '\n';
}

/// `logits_at` gives ours at a position.
template <class Logits>
Vector divergences_from(const TensorMap& reference, const Logits& logits_at) {
  const Tensor& logits = reference.at("logits");
  const std::vector<float> expected = logits.floats();
  Vector divergences;
  for (const int position : reference.at("positions").values<int>()) {
    divergences.push_back(
        kl_divergence(row_of(expected, std::ssize(divergences), logits.shape[1]), logits_at(position)));
  }
  return divergences;
}

/// For the reference's greedy reply, as far as its first near tie.
std::pair<Request, std::vector<TokenId>> greedy_case(const TensorMap& reference) {
  std::vector<TokenId> greedy = reference.at("greedy_ids").values<TokenId>();
  const std::vector<float> margins = reference.at("greedy_margins").floats();
  greedy.resize(std::ranges::find_if(margins, [](float margin) { return margin < kNearTie; }) - margins.begin());
  return {{.prompt = reference.at("prompt_ids").values<TokenId>(),
           .max_tokens = greedy.size(),
           .sampling = Sampling{0},
           .ignore_eos = true},
          greedy};
}

TensorMap reference_of(const std::string& name) {
  return read_safetensors(fixtures() / name / "reference.safetensors");
}

void expect_model_conforms(const std::string& name, const Model& model) {
  const TensorMap reference = reference_of(name);
  for (const int chunk : {1000, 1}) {
    Engine engine(model, Cache(model), {chunk});
    const std::vector<float> logits = engine.logits(reference.at("input_ids").values<TokenId>());
    const auto logits_at = [&](int position) { return row_of(logits, position, model.info().vocab_size); };
    expect_conforming(divergences_from(reference, logits_at), name.ends_with("moe"),
                      name + (chunk == 1 ? ", token by token" : ", as a prompt"));
    const auto [request, greedy] = greedy_case(reference);
    EXPECT_EQ(engine.submit(request).finish().tokens, greedy);
  }
}

class Conformance : public OnEveryBackend {
 protected:
  static void check(const std::string& name) {
    expect_model_conforms(name, Model::load(fixtures() / name, {GetParam()}));
  }
};

TEST_P(Conformance, Fixtures) {
  TRELLIQ_NEEDS_FIXTURES();
  for (const char* name : {"llama", "qwen2", "qwen3"}) check(name);
}

TEST_P(Conformance, GemmaFixture) {
  TRELLIQ_NEEDS_FIXTURES();
  check("gemma2");
}

TEST_P(Conformance, HybridFixtures) {
  TRELLIQ_NEEDS_FIXTURES();
  for (const char* name : {"qwen3_5", "qwen3_5_moe"}) check(name);
}

TEST_P(Conformance, AnMtpLayerChangesNoLogit) {
  TRELLIQ_NEEDS_FIXTURES();
  for (const std::string name : {"qwen3_5", "qwen3_5_moe"}) {
    const TensorMap reference = reference_of(name);
    const Checkpoint checkpoint = Checkpoint::open(fixtures() / name);
    const auto program_with = [&](bool mtp) {
      Program program = lower(read_model_spec(checkpoint.config), checkpoint, {mtp});
      program.ropes.at(0).axes.clear();  // Loaded moves tokens along the other axes, and this is text.
      return program;
    };
    const Program plain = program_with(false);
    const Program drafting = program_with(true);
    Loaded without(backend(), plain, {.pages = 5, .slots = 1});
    Loaded with(backend(), drafting, {.pages = 5, .slots = 1});
    std::vector<TokenId> tokens = reference.at("input_ids").values<TokenId>();
    const bool on_cpu = GetParam().device == "cpu";
    if (on_cpu) tokens.resize(12);  // Its rows are the same in any step, which the test above has checked.
    for (const int rows : {kMaxOutputs, 8, 4, 1}) {
      const Results results = with.run({tokens}, rows).front();
      const std::string what = concat(name, " with its MTP layer, ", rows, " rows a step");
      EXPECT_TRUE(results == without.run({tokens}, rows).front()) << what;
      if (on_cpu) break;
      const auto logits_at = [&](int position) { return results.at(position); };
      expect_conforming(divergences_from(reference, logits_at), name.ends_with("moe"), what);
    }
  }
}

TRELLIQ_ON_EVERY_BACKEND(Conformance);

/// The parameter is two devices.
class SplitFixtures : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    TRELLIQ_NEEDS_FIXTURES();
    if (GetParam() != "cpu,cpu" && cuda::gpu_count() == 0) GTEST_SKIP() << "There is no GPU.";
  }

  /// Without a drafter, one has the fixture's MTP layer, or else drafts with n-grams.
  static void check(const std::string& name, const PlacementOptions& placement, const char* drafter = nullptr) {
    ModelOptions options = {.device = {GetParam(), "auto", 1}, .placement = placement};
    if (drafter != nullptr) options.draft_model = fixtures() / drafter;
    if (drafter == nullptr && !name.starts_with("qwen3_5")) options.drafter = Drafter::kNgram;
    const Model model = Model::load(fixtures() / name, options);
    ASSERT_EQ(Cache(model).plan().devices.size(), 2);
    expect_model_conforms(name, model);

    // The second round finds the first's prefixes. Short chunks make the long prompt follow itself through the parts.
    const TensorMap reference = reference_of(name);
    const auto [request, greedy] = greedy_case(reference);
    Request longer = request;
    longer.prompt = reference.at("input_ids").values<TokenId>();
    longer.prompt.resize(150);
    Engine engine(model, Cache(model, {1024}), {.chunk_tokens = 32, .deterministic = true, .adaptive_drafts = false});
    const Event alone =
        Engine(model, Cache(model, {256}), {.deterministic = true, .max_drafts = 0}).submit(longer).finish();
    int proposed = 0;
    for (int round = 0; round < 2; ++round) {
      std::vector<Generation> batch = engine.submit({longer, request});
      const Event first = batch[0].finish();
      const Event second = batch[1].finish();
      expect_same_reply(first, alone);
      EXPECT_EQ(second.tokens, greedy);
      EXPECT_GE(first.usage.cached_tokens, round * 140);
      proposed += first.usage.proposed_drafts + second.usage.proposed_drafts;
    }
    EXPECT_GT(proposed, 0) << name;
  }
};

TEST_P(SplitFixtures, DenseOnesConform) {
  check("llama", {.layers = {1, 2}}, "qwen2");
  check("qwen2", {.layers = {2, 1}}, "llama");
  check("qwen3", {.layers = {0, 3}}, "llama");
  check("gemma2", {.layers = {1, 2}});
}

TEST_P(SplitFixtures, HybridOnesConform) {
  check("qwen3_5", {.layers = {2, 2}});
  check("qwen3_5_moe", {.layers = {1, 3}, .cpu_experts = GetParam() == "cuda,cuda" ? 0 : 3});
}

INSTANTIATE_TEST_SUITE_P(On, SplitFixtures, testing::Values("cpu,cpu", "cpu,cuda", "cuda,cpu", "cuda,cuda"),
                         [](const auto& test) {
                           return std::string(test.param).replace(test.param.find(','), 1, "_");
                         });

void expect_devices_agree(const SyntheticModel& shape, int length) {
  const Model on_cpu = Model::synthesize(shape, {{"cpu"}, {length}});
  const int vocab_size = on_cpu.info().vocab_size;
  const std::vector<TokenId> tokens = random_tokens(length, vocab_size, 3);
  const std::vector<float> expected = Engine(on_cpu, Cache(on_cpu, {length})).logits(tokens);
  for (const char* kernels : {"auto", "portable"}) {
    const Model on_gpu = Model::synthesize(shape, {{"cuda", kernels}, {length}});
    for (const int chunk : {1, 4, 32, length}) {
      const std::vector<float> actual = Engine(on_gpu, Cache(on_gpu, {length}), {chunk}).logits(tokens);
      Vector divergences;
      for (int i = 0; i < 64; ++i) {
        const int row = i * length / 64;
        divergences.push_back(kl_divergence(row_of(expected, row, vocab_size), row_of(actual, row, vocab_size)));
      }
      expect_conforming(divergences, on_cpu.info().experts > 0,
                        concat(shape.shape, ", ", shape.codebook, ", ", kernels, " kernels, ", chunk, " rows a step"));
    }
  }
}

TEST(FullSize, GpuAndCpuAgree) {
  if (cuda::gpu_count() == 0) GTEST_SKIP() << "There is no GPU.";
  for (const char* codebook : {"mul1", "mcg"}) expect_devices_agree({"llama-8b", 4, codebook, 2}, 160);
}

// Four layers are three delta nets and one with attention.
TEST(FullSize, GpuAndCpuAgreeOnHybrids) {
  if (cuda::gpu_count() == 0) GTEST_SKIP() << "There is no GPU.";
  for (const char* shape : {"qwen3.5-27b", "qwen3.5-35b-a3b"}) expect_devices_agree({shape, 4, "mul1", 4}, 160);
}

// Of two layers, the second has experts or, in Gemma 4, the broad heads.
TEST(FullSize, GpuAndCpuAgreeOnOtherMixtures) {
  if (cuda::gpu_count() == 0) GTEST_SKIP() << "There is no GPU.";
  for (const char* shape : {"glm-4.5-air", "glm-4.7-flash", "gemma4-26b-a4b", "gpt-oss-20b"})
    expect_devices_agree({shape, 4, "mul1", 2}, 160);
}

}  // namespace
}  // namespace trelliq::test
