#include "checkpoint/checkpoint.hpp"

#include "core/text.hpp"
#include "support/files.hpp"
#include "support/programs.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::test {
namespace {

using E = CheckpointError;

/// A one-layer EXL3 Llama that a test changes and then saves.
class Folders : public testing::Test {
 protected:
  Folders() {
    tensors["model.embed_tokens.weight"] = random_.normal({50, 96});
    for (const char* norm : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"}) {
      tensors[concat("model.", norm, ".weight")] = random_.normal({96});
    }
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
      put(concat("model.layers.0.", name, "_proj"), random_.trellis(96, 96, {exl3::Codebook::kMul1, 5}));
    }
    write_config("");
  }

  void put(const std::string& prefix, const Matrix& matrix) {
    tensors[prefix + ".trellis"] = matrix.weights;
    tensors[prefix + ".suh"] = matrix.trellis.value().input_scales;
    tensors[prefix + ".svh"] = matrix.trellis.value().output_scales;
    tensors[prefix + ".mul1"] = random_.normal({1});
  }

  void write_config(const std::string& more) const {
    folder.write("config.json",
                 concat(R"({"model_type": "llama", "hidden_size": 96, "intermediate_size": 96, "vocab_size": 50,
        "num_hidden_layers": 1, "num_attention_heads": 3, "tie_word_embeddings": true)",
                        more, "}"));
  }

  void save() const { folder.write("model.safetensors", safetensors_bytes(tensors)); }

  void save_in_two_shards() const {
    const auto middle = std::next(tensors.begin(), 9);
    folder.write("model-00001-of-00002.safetensors", safetensors_bytes(TensorMap(tensors.begin(), middle)));
    folder.write("model-00002-of-00002.safetensors", safetensors_bytes(TensorMap(middle, tensors.end())));
  }

  [[nodiscard]] std::vector<float> logits() const {
    const Model model = Model::load(folder.path(), {{"cpu"}});
    return Engine(model, Cache(model)).logits(std::vector{1, 2, 3});
  }

  [[nodiscard]] auto inspecting() const {
    return [this] { inspect(folder.path()); };
  }

  TemporaryFolder folder;
  TensorMap tensors;

 private:
  RandomProgram random_;
};

TEST_F(Folders, InspectDescribesTheModel) {
  save();
  folder.write("generation_config.json", R"({"eos_token_id": [7, 9], "do_sample": true, "top_k": 20})");
  const ModelInfo info = inspect(folder.path());
  ASSERT_EQ(info.layer_formats.size(), 1);
  EXPECT_EQ(info.layer_formats[0].format, "2.5-bit mul1");
  EXPECT_EQ(info.layer_formats[0].parameters, 7 * 96 * 96);
  EXPECT_EQ(info.head_format, "f16");
  EXPECT_EQ(info.cache_bytes_per_token, 2 * 96 * 2);
  EXPECT_THAT(info.eos_tokens, testing::ElementsAre(7, 9));
  EXPECT_EQ(info.sampling.top_k, 20);
  EXPECT_EQ(info.sampling.temperature, 1);
}

TEST_F(Folders, ShardsAndStrayFilesChangeNothing) {
  save();
  folder.write("model.safetensors.index.json", R"({"weight_map": {"x": "model-00001-of-00009.safetensors"}})");
  const std::vector<float> expected = logits();
  std::filesystem::remove(folder.path() / "model.safetensors");
  save_in_two_shards();
  folder.write("._model-00001-of-00002.safetensors", "a resource fork");
  folder.write("consolidated.safetensors", "version https://git-lfs.github.com/spec/v1");
  EXPECT_EQ(logits(), expected);
}

TEST_F(Folders, PackedSignsEqualTheirScales) {
  const std::string prefix = "model.layers.0.mlp.up_proj";
  const std::vector<std::uint16_t> words = {1, 0x8000, 0xF0F0, 0x1234, 0, 0xFFFF, 7, 9};
  std::vector<float> signs(128);
  for (int channel = 0; channel < 128; ++channel)
    signs[channel] = (words[channel / 16] >> channel % 16 & 1) != 0 ? -1 : 1;
  tensors[prefix + ".suh"] = tensors[prefix + ".svh"] = float_tensor(signs, {128});
  save();
  const std::vector<float> expected = logits();
  tensors.erase(prefix + ".suh");
  tensors.erase(prefix + ".svh");
  tensors[prefix + ".su"] = tensors[prefix + ".sv"] =
      make_tensor("", DType::kI16, {8}, std::as_bytes(std::span(words)));
  save();
  EXPECT_EQ(logits(), expected);
}

TEST_F(Folders, APaddedPlainHeadIsCropped) {
  save();
  const std::vector<float> expected = logits();
  const std::vector<float> table = tensors.at("model.embed_tokens.weight").floats();
  std::vector<float> padded(std::size_t{128} * 128, 9);
  for (std::size_t i = 0; i < table.size(); ++i) padded[i / 96 * 128 + i % 96] = table[i];
  tensors["lm_head.weight"] = float_tensor(padded, {128, 128});
  save();
  EXPECT_EQ(logits(), expected);
}

TEST_F(Folders, NamesAMissingShard) {
  save_in_two_shards();
  std::filesystem::remove(folder.path() / "model-00002-of-00002.safetensors");
  EXPECT_THAT(inspecting(), throws_with<E>("model-00002-of-00002.safetensors", "missing"));
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "rest.safetensors"}})");
  EXPECT_THAT(inspecting(), throws_with<E>("rest.safetensors", "missing"));
}

TEST_F(Folders, RefusesTwoCopiesOfATensor) {
  save();
  save_in_two_shards();
  EXPECT_THAT(inspecting(), throws_with<E>("is also in", "model.safetensors"));
}

TEST_F(Folders, OneAddOnForTheTowerOverridesTheShards) {
  tensors["visual.norm.bias"] = float_tensor({1}, {1});
  save();
  const std::string add_on = safetensors_bytes({{"visual.norm.bias", float_tensor({2}, {1})}});
  folder.write("vision_k6.safetensors", add_on);
  EXPECT_THAT(Checkpoint::open(folder.path()).require("visual.norm.bias").floats(), testing::ElementsAre(2));
  folder.write("vision_k4.safetensors", add_on);
  EXPECT_THAT(inspecting(), throws_with<E>("vision_k4.safetensors", "is also in", "vision_k6.safetensors"));
}

TEST_F(Folders, NamesATensorThatContradictsTheConfig) {
  save();
  write_config(R"(, "intermediate_size": 200)");
  EXPECT_THAT(inspecting(), throws_with<E>("gate_proj.trellis", "[8, 8, 40]", "200 outputs", "config.json"));
  write_config(R"(, "vocab_size": 60)");
  EXPECT_THAT(inspecting(), throws_with<E>("embed_tokens.weight", "[50, 96]", "[60, 96]"));
  write_config(R"(, "num_hidden_layers": 2)");
  EXPECT_THAT(inspecting(), throws_with<E>("model.layers.1.", "missing"));
  write_config(R"(, "tie_word_embeddings": false)");
  EXPECT_THAT(inspecting(), throws_with<E>("lm_head.weight", "missing"));
  write_config("");
  tensors["model.layers.1.input_layernorm.weight"] = tensors.at("model.norm.weight");
  save();
  EXPECT_THAT(inspecting(), throws_with<E>("model.layers.1.", "num_hidden_layers"));
}

TEST_F(Folders, RefusesWeightsOfAnotherFamily) {
  tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = tensors.at("model.norm.weight");
  save();
  EXPECT_NO_THROW(inspect(folder.path()));
  tensors["model.layers.0.self_attn.q_norm.weight"] = tensors.at("model.norm.weight");
  save();
  EXPECT_THAT(inspecting(), throws_with<E>("q_norm.weight", "LlamaForCausalLM"));
}

TEST_F(Folders, RefusesADownloadThatEndsInZeros) {
  std::string bytes = safetensors_bytes(tensors);
  std::fill(bytes.end() - 1000, bytes.end(), '\0');
  folder.write("model.safetensors", bytes);
  EXPECT_THAT(inspecting(), throws_with<E>("model.safetensors", "all zeros", "again"));
}

TEST_F(Folders, RefusesAHalfRateInAnotherCodebook) {
  tensors.erase("model.layers.0.mlp.up_proj.mul1");
  save();
  EXPECT_THAT(inspecting(), throws_with<E>("up_proj.trellis", "2.5 bits", "mul1"));
}

TEST_F(Folders, NamesOtherFormats) {
  folder.write("pytorch_model.bin", "");
  EXPECT_THAT(inspecting(), throws_with<E>("pytorch_model.bin", "safetensors"));
  folder.write("model.gguf", "GGUF");
  EXPECT_THAT(inspecting(), throws_with<E>("GGUF", "EXL3"));
  tensors["model.layers.0.mlp.up_proj.q_weight"] = tensors.at("model.norm.weight");
  save();
  EXPECT_THAT(inspecting(), throws_with<E>("EXL2", "q_weight"));
  write_config(R"(, "quantization_config": {"quant_method": "gptq"})");
  EXPECT_THAT(inspecting(), throws_with<E>("GPTQ", "EXL3"));
  EXPECT_THAT([&] { check_config(folder.path() / "config.json"); }, throws_with<E>("GPTQ"));
}

TEST_F(Folders, NaNWeightsFailOnlyTheRequestsThatMeetThem) {
  std::vector<float> table = tensors.at("model.embed_tokens.weight").floats();
  tensors["lm_head.weight"] = float_tensor(table, {50, 96});
  table[0] = NAN;
  tensors["model.embed_tokens.weight"] = float_tensor(table, {50, 96});
  save();
  const Model model = Model::load(folder.path());
  Engine engine(model, Cache(model));
  auto generations = engine.submit(std::vector<Request>{{{0}, 1}, {{1}, 1}});
  EXPECT_THAT([&] { generations[0].finish(); }, throws_with<E>("not finite"));
  EXPECT_EQ(generations[1].finish().tokens.size(), 1);
}

}  // namespace
}  // namespace trelliq::test
