// From tokens to the text of a reply.

#include "core/text.hpp"

#include "checkpoint/vocabulary.hpp"
#include "engine/reply_text.hpp"
#include "support/files.hpp"
#include "support/mutate.hpp"
#include "trelliq/error.hpp"

namespace trelliq::test {
namespace {

using testing::ElementsAre;

constexpr const char* kByteLevel = R"({"decoder": {"type": "ByteLevel"},
    "model": {"vocab": {"Ġa": 0, "Ċ": 1, "Ã": 2, "©": 3, "beyond": 99}},
    "added_tokens": [{"id": 4, "content": "<end>", "special": true}, {"id": 5, "content": "<｜a b｜>", "special": false}]})";

TEST(Vocabularies, UndoByteLevelSpelling) {
  const TemporaryFolder folder;
  folder.write("tokenizer.json", kByteLevel);
  folder.write("tokenizer_config.json", R"({"eos_token": {"content": "<turn>"},
      "added_tokens_decoder": {"6": {"content": "<turn>", "special": true}}})");
  const Vocabulary vocabulary = Vocabulary::read(folder.path(), 10);
  EXPECT_THAT(vocabulary.pieces, ElementsAre(" a", "\n", "\xC3", "\xA9", "", "<｜a b｜>", ""));
  EXPECT_EQ(vocabulary.eos, 6);
  EXPECT_EQ(vocabulary.special_tokens.at("<end>"), 4);
}

TEST(Vocabularies, UndoSentencePieceSpelling) {
  const TemporaryFolder folder;
  folder.write("tokenizer.json", R"({"model": {"vocab": [["▁a▁", -1], ["<0x0A>", 0], ["<0xZZ>", 0]]},
      "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                                                    {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip"}]}})");
  EXPECT_THAT(Vocabulary::read(folder.path(), 10).pieces, ElementsAre(" a ", "\n", "<0xZZ>"));
}

TEST(Vocabularies, ADamagedTokenizerIsRefusedOrWithinItsLimit) {
  const TemporaryFolder folder;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    folder.write("tokenizer.json", mutate(kByteLevel, random));
    try {
      ASSERT_LE(Vocabulary::read(folder.path(), 10).pieces.size(), 10);
    } catch (const CheckpointError& error) {
      ASSERT_TRUE(is_tidy(error.what())) << error.what();
    }
  }
}

TEST(ReplyTexts, HoldACharacterUntilItIsWhole) {
  ReplyText text({});
  EXPECT_EQ(text.append("a\xF0\x9F"), "a");
  EXPECT_EQ(text.append("\x98"), "");
  EXPECT_EQ(text.append("\x80\xE2"), "😀");
  EXPECT_EQ(text.flush(), "\uFFFD");
}

TEST(ReplyTexts, ReplaceInvalidBytes) {
  // A stray continuation, a cut character, an overlong form and a surrogate.
  EXPECT_EQ(ReplyText({}).append("\x80-\xE2\x82-\xC0\xAF-\xED\xA0\x80"),
            "\uFFFD-\uFFFD-\uFFFD\uFFFD-\uFFFD\uFFFD\uFFFD");
}

TEST(ReplyTexts, ReleaseWhatOnlyBeganLikeAStop) {
  ReplyText text({"STOP", "TO"});
  EXPECT_EQ(text.append("a ST"), "a ");
  EXPECT_EQ(text.append("AR S"), "STAR ");
  EXPECT_EQ(text.append("TOP!"), "");
  EXPECT_TRUE(text.stopped());
  EXPECT_EQ(text.flush(), "");
}

TEST(ReplyTexts, GiveTheSameTextHoweverItIsCut) {
  const std::array<std::string, 6> letters = {"a", "b", "é", "😀", "\xE2", "\x80"};
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    const auto word = [&](int length, int kinds) {
      std::string made;
      for (int i = 0; i < length; ++i) made += letters.at(random() % kinds);
      return made;
    };
    const std::string bytes = word(30, 6);
    const std::string stop = word(3, 3);
    ReplyText whole({});
    std::string expected = whole.append(bytes);
    expected += whole.flush();
    expected.resize(std::min(expected.size(), expected.find(stop)));

    ReplyText pieces({stop});
    std::string actual;
    for (std::size_t at = 0, size = 0; at < bytes.size() && !pieces.stopped(); at += size) {
      size = 1 + random() % 4;
      actual += pieces.append(bytes.substr(at, size));
    }
    ASSERT_EQ(actual + pieces.flush(), expected) << "seed " << seed;
  }
}

TEST(Messages, QuoteKeepsTextHarmless) {
  EXPECT_EQ(quote("a\n\x1B[2J"), "'a??[2J'");
  EXPECT_LT(quote(std::string(100000, 'x')).size(), 500);
}

}  // namespace
}  // namespace trelliq::test
