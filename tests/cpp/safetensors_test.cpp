#include "checkpoint/safetensors.hpp"

#include <sys/stat.h>

#include "core/text.hpp"
#include "support/files.hpp"
#include "support/mutate.hpp"
#include "trelliq/error.hpp"

namespace trelliq::test {
namespace {

class Safetensors : public testing::Test {
 protected:
  [[nodiscard]] TensorMap read(const std::string& bytes) const {
    return read_safetensors(folder.write("model.safetensors", bytes));
  }

  [[nodiscard]] auto reading(const std::string& bytes) const {
    return [this, bytes] { return read(bytes); };
  }

  TemporaryFolder folder;
};

TensorMap random_tensors(std::mt19937& random) {
  TensorMap tensors;
  for (auto count = 1 + random() % 4; count > 0; --count) {
    Tensor tensor{concat("layer.", random() % 100), static_cast<DType>(random() % 5), Shape(random() % 4), {}};
    for (std::int64_t& size : tensor.shape) size = static_cast<std::int64_t>(random() % 5);
    std::vector<std::byte> data(tensor.bytes());
    for (std::byte& byte : data) byte = static_cast<std::byte>(random());
    tensors[tensor.name] = make_tensor(tensor.name, tensor.dtype, tensor.shape, data);
  }
  return tensors;
}

std::string one_tensor(const std::string& shape, const std::string& offsets) {
  return safetensors_bytes(concat(R"({"w": {"dtype": "F16", "shape": )", shape, R"(, "data_offsets": )", offsets, "}}"),
                           "12345678");
}

TEST_F(Safetensors, ReadsBackWhatWasWritten) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const std::string bytes = safetensors_bytes(random_tensors(random));
    ASSERT_EQ(safetensors_bytes(read(bytes)), bytes) << "seed " << seed;
  }
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string bytes = one_tensor("[4]", "[0, 8]");
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    ASSERT_THAT(reading(bytes.substr(0, size)), throws_with<CheckpointError>("model.safetensors", "truncated", "again"))
        << size;
  }
}

TEST_F(Safetensors, ADamagedHeaderIsRefusedOrItsTensorsCanBeRead) {
  int refused = 0;
  constexpr int kCases = 3000;
  for (unsigned seed = 0; seed < kCases; ++seed) {
    std::mt19937 random(seed);
    const std::string whole = safetensors_bytes(random_tensors(random));
    const std::size_t header_end = whole.find("]}}") + 3;
    std::string bytes = safetensors_bytes(mutate(whole.substr(8, header_end - 8), random), whole.substr(header_end));
    if (seed % 10 == 0) bytes[random() % 8] = static_cast<char>(random());
    TensorMap tensors;
    try {
      tensors = read(bytes);
    } catch (const CheckpointError& error) {
      ASSERT_TRUE(is_tidy(error.what())) << "seed " << seed << ": " << error.what();
      ASSERT_THAT(error.what(), testing::HasSubstr("model.safetensors")) << "seed " << seed;
      ++refused;
    }
    for (const auto& [name, tensor] : tensors) {
      if (tensor.dtype == DType::kOther) continue;
      ASSERT_EQ(tensor.values<char>().size(), tensor.bytes()) << "seed " << seed;
    }
  }
  EXPECT_GT(refused, kCases / 10);
  EXPECT_LT(refused, kCases * 9 / 10);
}

TEST_F(Safetensors, SaysWhatIsWrong) {
  using E = CheckpointError;
  EXPECT_THAT(reading(one_tensor("[4]", "[100, 108]")), throws_with<E>("'w'", "outside the file"));
  EXPECT_THAT(reading(one_tensor("[3]", "[0, 8]")), throws_with<E>("'w'", "[3]", "8 bytes"));
  EXPECT_THAT(reading(one_tensor("[4]", "[8, 0]")), throws_with<E>("'w'", "data_offsets"));
  EXPECT_THAT(reading(one_tensor("[-4]", "[0, 8]")), throws_with<E>("'w'", "shape"));
  EXPECT_THAT(reading(one_tensor("[4294967296, 4294967296]", "[0, 0]")), throws_with<E>("'w'", "contradicts"));
  EXPECT_THAT(reading(std::string(64, '\xFF')), throws_with<E>("18446744073709551615 bytes", "limit"));
  EXPECT_THAT(reading(std::string(64, '\0')), throws_with<E>("header", "empty"));
  EXPECT_THAT(reading(safetensors_bytes(std::string(100000, '['), "")), throws_with<E>("nested"));
  EXPECT_THAT(reading("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), throws_with<E>("git lfs pull"));
  EXPECT_THAT(reading("GGUF and the rest"), throws_with<E>("GGUF"));
  EXPECT_THAT(reading(safetensors_bytes(R"({"a": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]},
                                            "b": {"dtype": "F16", "shape": [2], "data_offsets": [2, 6]}})",
                                        "123456")),
              throws_with<E>("'b'", "overlaps", "'a'"));
}

TEST_F(Safetensors, KeepsTensorsOfOtherTypesAndIgnoresMetadata) {
  const TensorMap tensors = read(safetensors_bytes(
      R"({"__metadata__": {"format": "pt"}, "ids": {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]}}   )",
      "12345678"));
  ASSERT_EQ(tensors.size(), 1);
  EXPECT_EQ(tensors.at("ids").dtype, DType::kOther);
}

TEST_F(Safetensors, AFileThatShrinksLaterGivesAnError) {
  const TensorMap tensors = read(one_tensor("[4]", "[0, 8]"));
  std::filesystem::resize_file(folder.path() / "model.safetensors", 10);
  EXPECT_THAT([&] { return tensors.at("w").floats(); }, throws_with<CheckpointError>("truncated while"));
}

TEST_F(Safetensors, DoesNotWaitForAPipe) {
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { read_safetensors(folder.path() / "pipe"); }, throws_with<CheckpointError>("not a regular file"));
}

}  // namespace
}  // namespace trelliq::test
