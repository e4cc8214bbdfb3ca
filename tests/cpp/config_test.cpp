#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "models/spec.hpp"
#include "support/files.hpp"
#include "support/mutate.hpp"
#include "trelliq/error.hpp"

namespace trelliq::test {
namespace {

/// Of two equal keys, the later counts.
std::string config_with(const std::string& more) {
  return concat(R"({"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,)", '\n',
                R"("num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 100, "rms_norm_eps": 1e-5,)", '\n',
                R"("max_position_embeddings": 256, )", more, "}");
}

ModelSpec spec_of(const std::string& text) { return read_model_spec(Config::parse(text, "'config.json'")); }

std::vector<int> windows_of(const std::string& more) {
  std::vector<int> windows;
  for (LayerSpec& layer : spec_of(config_with(more)).layers) windows.push_back(layer.attention().shape.window);
  return windows;
}

TEST(Configs, LoadAsEditorsSaveThem) {
  const std::string plain =
      config_with(R"("note": "caf\u00e9 NaN \" [", "limit": [0, Infinity, NaN], "head_dim": 16.0)");
  std::string crlf;
  std::string little_endian = "\xFF\xFE";
  std::string big_endian = "\xFE\xFF";
  for (const char c : plain) {
    crlf += c == '\n' ? std::string("\r\n") : std::string(1, c);
    little_endian += {c, '\0'};
    big_endian += {'\0', c};
  }
  for (const std::string& text : {plain, crlf, "\xEF\xBB\xBF" + crlf, little_endian, big_endian}) {
    EXPECT_EQ(spec_of(text).layers.at(1).attention().shape.head_dim, 16);
    EXPECT_EQ(Config::parse(text, "").require<std::string>("note"), "caf\xC3\xA9 NaN \" [");
  }
}

TEST(Configs, ErrorsNameTheFileAndTheKey) {
  const auto reading = [](const std::string& more) { return [more] { spec_of(config_with(more)); }; };
  using E = CheckpointError;
  EXPECT_THAT(reading(R"("hidden_size": "big")"),
              throws_with<E>("config.json", "'hidden_size'", "whole number", "big"));
  EXPECT_THAT(reading(R"("vocab_size": null)"), throws_with<E>("'vocab_size' is missing"));
  EXPECT_THAT(reading(R"("num_hidden_layers": 1000000000)"), throws_with<E>("'num_hidden_layers'", "1 to 1024"));
  EXPECT_THAT(reading(R"("num_key_value_heads": 3)"), throws_with<E>("'num_key_value_heads'", "divide"));
  EXPECT_THAT(reading(R"("head_dim": 512)"), throws_with<E>("'head_dim'", "256"));
  EXPECT_THAT(reading(R"("rope_scaling": {"type": "linear"})"), throws_with<E>("'rope_scaling.factor' is missing"));
  EXPECT_THAT(reading(R"("rope_scaling": {"type": "new"})"), throws_with<E>("'new'", "yarn"));
  EXPECT_THAT(reading(R"("architectures": ["LlamaForSequenceClassification"])"),
              throws_with<E>("LlamaForSequenceClassification", "Qwen3ForCausalLM"));
  EXPECT_THAT(reading(R"("rope_parameters": {"full_attention": {}})"), throws_with<E>("each layer type"));
  EXPECT_NO_THROW(reading(R"("architectures": ["LLaMAForCausalLM"])")());
  EXPECT_THAT(reading(R"("a": 1,)"), throws_with<E>("config.json", "not valid JSON", "line 3"));
}

TEST(Configs, WindowsFollowEachFamilysRules) {
  using testing::ElementsAre;
  EXPECT_THAT(windows_of(R"("sliding_window": 8)"), ElementsAre(kMaxContext, kMaxContext));
  EXPECT_THAT(windows_of(R"("model_type": "mistral")"), ElementsAre(4096, 4096));
  EXPECT_THAT(windows_of(R"("model_type": "mistral", "sliding_window": null)"), ElementsAre(kMaxContext, kMaxContext));
  const std::string qwen = R"("model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1)";
  EXPECT_THAT(windows_of(qwen), ElementsAre(kMaxContext, kMaxContext));
  EXPECT_THAT(windows_of(qwen + R"(, "use_sliding_window": true)"), ElementsAre(kMaxContext, 8));
}

TEST(Configs, YarnExtendsTheContext) {
  EXPECT_EQ(spec_of(config_with(R"("rope_scaling": {"type": "yarn", "factor": 4})")).max_context, 1024);
}

void expect_within_limits(ModelSpec model) {
  ASSERT_TRUE(model.hidden_size >= 1 && model.hidden_size <= kMaxWidth);
  ASSERT_TRUE(model.max_context >= 1 && model.max_context <= kMaxContext);
  const AttentionSpec& attention = model.layers.at(0).attention();
  const RopeSpec& rope = attention.rope.value();
  ASSERT_EQ(attention.shape.group() * attention.shape.kv_heads, attention.shape.heads);
  ASSERT_EQ(2 * rope.pairs(), attention.shape.head_dim);
  ASSERT_EQ(rope.long_frequencies.size(), rope.frequencies.size());
  ASSERT_TRUE(std::ranges::all_of(rope.frequencies, [](float frequency) { return std::isfinite(frequency); }));
  ASSERT_TRUE(std::isfinite(rope.amplitude));
}

TEST(Configs, ADamagedConfigIsRefusedOrWithinTheLimits) {
  const std::vector<std::string> variants = {
      R"("model_type": "qwen3", "head_dim": 8, "use_sliding_window": true, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"])",
      R"("rope_theta": 1e4, "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 64})",
      R"("rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4})",
      R"("original_max_position_embeddings": 64, "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [1, 2, 3, 4]})",
      R"("architectures": ["MistralForCausalLM"], "hidden_act": "silu", "rope_scaling": {"type": "dynamic", "factor": 2})",
      R"("tie_word_embeddings": true, "rope_scaling": {"type": "proportional", "partial_rotary_factor": 0.5, "factor": 2})"};
  for (const std::string& variant : variants) expect_within_limits(spec_of(config_with(variant)));
  int refused = 0;
  constexpr int kCases = 6000;
  for (unsigned seed = 0; seed < kCases; ++seed) {
    std::mt19937 random(seed);
    const std::string text = mutate(config_with(variants[seed % variants.size()]), random);
    try {
      ASSERT_NO_FATAL_FAILURE(expect_within_limits(spec_of(text))) << text;
    } catch (const CheckpointError& error) {
      ASSERT_TRUE(is_tidy(error.what())) << error.what();
      ASSERT_THAT(error.what(), testing::HasSubstr("config.json"));
      ++refused;
    }
  }
  EXPECT_GT(refused, kCases / 10);
  EXPECT_LT(refused, kCases * 9 / 10);
}

}  // namespace
}  // namespace trelliq::test
