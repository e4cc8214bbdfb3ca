#include <cstdlib>
#include <fstream>

#include "core/text.hpp"
#include "models/registry.hpp"
#include "models/synthetic.hpp"
#include "support/files.hpp"
#include "support/mutate.hpp"
#include "trelliq/error.hpp"

namespace trelliq::test {
namespace {

std::string table_of_families() {
  constexpr std::array kOracles = {"transformers, and a fixture", "transformers", "A relative in transformers",
                                   "A plain reference"};
  std::string table = "| Architecture | Differences from Llama | Images | Checked against |\n|---|---|---|---|\n";
  for (const Family& family : all_families()) {
    table +=
        concat("| `", family.architecture, "` | ", family.differences, " | ", family.read_tower != nullptr ? "Yes" : "",
               " | ", kOracles.at(static_cast<int>(family.oracle)), " |\n");
  }
  return table;
}

TEST(Families, TheTableInTheDocsIsTheRegistry) {
  const std::filesystem::path page = checkout() / "docs" / "families.md";
  const std::string text = read_file(page);
  const std::size_t start = text.find("| Architecture |");
  ASSERT_NE(start, std::string::npos);
  const std::string wanted = text.substr(0, start) + table_of_families() + text.substr(text.find("\n\n", start) + 1);
  if (std::getenv("TRELLIQ_UPDATE_DOCS") != nullptr) std::ofstream(page) << wanted;  // NOLINT(concurrency-mt-unsafe)
  EXPECT_EQ(read_file(page), wanted) << "Run this test with TRELLIQ_UPDATE_DOCS=1.";
}

TEST(Families, ADamagedConfigOfAnyIsReadOrRefusedByName) {
  const std::string settings =
      R"(, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99,
      "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 9, "rotary_dim": 4,
      "sliding_window_pattern": 2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2,
      "n_shared_experts": 1, "moe_layer_freq": 1, "moe_layer_interval": 1, "moe_intermediate_size": 8, "kv_lora_rank": 8,
      "enable_moe_block": true, "hidden_size_per_layer_input": 0, "per_layer_config": {"1": {"head_dim": 8}},
      "no_rope_layers": [1, 0], "index_topk_pattern": "FS", "index_topk_freq": 2, "partial_rotary_factor": 0.5,
      "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1}}, {"ffn": {"no_op": true}}]})";
  for (unsigned seed = 0; const Family& family : all_families()) {
    const auto read = [&](const std::string& rest) {
      const bool wraps = family.architecture.ends_with("Generation");
      const std::string text = concat(R"({"architectures": [")", family.architecture, "\"]",
                                      wraps ? R"(, "text_config": {"note": 0)" + rest + "}" : rest);
      return read_model_spec(Config::parse(text, "'config.json'"));
    };
    ASSERT_EQ(read(settings).architecture, family.architecture);
    for (int trial = 0; trial < 60; ++trial) {
      std::mt19937 random(seed++);
      try {
        read(mutate(settings, random));
      } catch (const CheckpointError& error) {
        ASSERT_THAT(error.what(), testing::HasSubstr("config.json"));
      }
    }
  }
}

}  // namespace
}  // namespace trelliq::test
