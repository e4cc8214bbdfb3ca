// Model::encode and its kin. Python's tests compare their results with transformers.

#include <future>
#include <numeric>
#include <stdexcept>

#include "support/files.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::test {
namespace {

class Encode : public testing::Test {
 protected:
  static constexpr int kHeight = 50;
  static constexpr int kWidth = 70;

  void SetUp() override {
    TRELLIQ_NEEDS_FIXTURES();
    std::iota(bytes_.begin(), bytes_.end(), 0);
  }

  static Model load(std::optional<std::int64_t> cache_bytes = {}) {
    return Model::load(fixtures() / "qwen3_5", {.device = {.device = "cpu", .threads = 1},
                                                .planned_cache = {.context = 64},
                                                .vision = {.cache_bytes = cache_bytes}});
  }

  [[nodiscard]] Image image() const { return {kHeight, kWidth, bytes_}; }

  /// Three frames of a second's video, so the second picture repeats its only one.
  static Clip empty_clip(const Model& model) {
    return model.start_clip({.frames = 9, .height = kHeight, .width = kWidth, .source_fps = 8, .max_frames = 3});
  }

  [[nodiscard]] Clip full_clip(const Model& model) const {
    Clip clip = empty_clip(model);
    for (std::size_t frame = 0; frame < clip.wanted().size(); ++frame) clip.add(image());
    return clip;
  }

 private:
  std::vector<std::uint8_t> bytes_ = std::vector<std::uint8_t>(kHeight * kWidth * 3);
};

TEST_F(Encode, VideoOfOneImageRepeatsItsEmbeddings) {
  const Model model = load();
  const Media still = model.encode(image());
  const Clip clip = full_clip(model);
  const Media video = model.encode(clip);
  EXPECT_THAT(clip.wanted(), testing::ElementsAre(0, 4, 8));
  EXPECT_THAT(std::vector(video.seconds().begin(), video.seconds().end()), testing::ElementsAre(0.25, 1.0));
  EXPECT_NE(video.placeholder(), still.placeholder());
  ASSERT_EQ(video.tokens(), 2 * still.tokens());
  EXPECT_TRUE(std::ranges::equal(video.embeddings().first(still.embeddings().size()), still.embeddings()));
  EXPECT_TRUE(std::ranges::equal(video.embeddings().last(still.embeddings().size()), still.embeddings()));
  EXPECT_EQ(model.pixel_values(clip).frames, 4);
  EXPECT_EQ(model.recall(still.id()).value().embeddings().data(), still.embeddings().data());
  EXPECT_EQ(model.recall(image()).value().id(), still.id());
  EXPECT_EQ(model.recall(clip).value().id(), video.id());
}

TEST_F(Encode, RefusesMisuse) {
  const Model model = load();
  const Model other = load();
  Clip empty = empty_clip(model);
  Clip full = full_clip(model);
  EXPECT_THAT([&] { return model.encode({kHeight + 1, kWidth, image().rgb}); }, throws_with<ArgumentError>("bytes"));
  EXPECT_THAT([&] { return model.encode(Image{}); }, throws_with<ArgumentError>("sides"));
  EXPECT_THAT([&] { return model.encode(image(), {.room = 3}); }, throws_with<ContextError>("4 tokens"));
  EXPECT_THAT([&] { return model.start_clip({.height = 1, .width = 1}); }, throws_with<ArgumentError>("frames"));
  EXPECT_THAT([&] { return model.encode(full, {.room = 7}); }, throws_with<ContextError>("8 tokens"));
  EXPECT_THAT([&] { empty.add({kHeight, kWidth}); }, throws_with<ArgumentError>("bytes"));
  EXPECT_THAT([&] { return model.encode(empty); }, throws_with<ArgumentError>("0 of its 3"));
  EXPECT_THAT([&] { full.add(image()); }, throws_with<ArgumentError>("already"));
  EXPECT_THAT([&] { return other.encode(full); }, throws_with<ArgumentError>("another model"));
  EXPECT_FALSE(model.vision_stats().tower_loaded);
  EXPECT_NE(model.encode(image()).id(), other.encode(image()).id());
}

TEST_F(Encode, WaiterSharesAnUncachedResultOrTakesOverAnAbandonedOne) {
  for (const bool abandons : {false, true}) {
    const Model model = load(0);
    const Clip clip = full_clip(model);
    std::promise<void> waiting;
    std::once_flag once;
    std::future<Media> second;
    const auto between_pictures = [&] {
      if (model.vision_stats().encoded_pictures == 0 || second.valid()) return;
      second = std::async(std::launch::async, [&] {
        return model.encode(clip, {.while_waiting = [&] { std::call_once(once, [&] { waiting.set_value(); }); }});
      });
      waiting.get_future().wait();
      if (abandons) throw std::logic_error("interrupted");
    };
    if (abandons) {
      EXPECT_THROW(std::ignore = model.encode(clip, {.while_waiting = between_pictures}), std::logic_error);
    } else {
      EXPECT_EQ(model.encode(clip, {.while_waiting = between_pictures}).frames(), 2);
    }
    EXPECT_EQ(second.get().frames(), 2);
    EXPECT_EQ(model.vision_stats().encoded_pictures, abandons ? 3 : 2);
    EXPECT_EQ(model.vision_stats().media_bytes, 0);
  }
}

TEST_F(Encode, AnImageAndAThreadThatWaitsForTheTowerCanBeInterrupted) {
  const Model model = load();
  const Clip clip = full_clip(model);
  // The first call comes before the tower is taken.
  const auto at_third_call = [](const std::function<void()>& act) {
    return EncodeOptions{.while_waiting = [act, calls = 0]() mutable {
      if (++calls < 3) return;
      act();
      throw std::logic_error("interrupted");
    }};
  };
  const auto wait_in_vain = [&] {
    auto waiter = std::async(std::launch::async, [&] { return model.encode(clip, at_third_call([] {})); });
    EXPECT_THROW(waiter.get(), std::logic_error);
  };
  EXPECT_THROW(std::ignore = model.encode(image(), at_third_call(wait_in_vain)), std::logic_error);
  EXPECT_EQ(model.vision_stats().encoded_pictures, 0);
  EXPECT_TRUE(std::ranges::equal(model.encode(image()).embeddings(), load().encode(image()).embeddings()));
}

}  // namespace
}  // namespace trelliq::test
