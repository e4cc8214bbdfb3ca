// Prompts with pictures, as the engine schedules and caches them.

#include <set>

#include "engine/ngram.hpp"
#include "support/engines.hpp"
#include "support/loops.hpp"

namespace trelliq::test {
namespace {

using Tokens = std::vector<TokenId>;
using PromptMedia = LoopTest;

constexpr TokenId kVideoPlaceholder = kPlaceholder - 1;
constexpr Traits kTakesPictures = {.media = true};
constexpr Traits kOnAGrid = {.media = true, .grid = true};
constexpr Traits kHybridOnAGrid = {.hybrid = true, .media = true, .grid = true};

/// What the reference needs to know of a request's pictures.
Extras extras_of(const Request& request) {
  Extras extras;
  auto next = request.prompt.begin();
  for (const Media& media : request.media) {
    const Media::State& state = media.state();
    for (int token = 0; token < state.tokens(); ++token, ++next) {
      next = std::find(next, request.prompt.end(), state.placeholder);
      const auto index = static_cast<int>(next - request.prompt.begin());
      const float* values = state.values.data<float>() + token * state.shape.floats();
      extras.embeddings[index].assign(values, values + state.shape.floats());
      if (token == 0 && state.bidirectional) extras.spans[index] = state.tokens();
    }
  }
  return extras;
}

TEST_P(PromptMedia, LogitsAreTheReferencesWhereverAStepWouldEnd) {
  Request request = asking({text(5, 1), picture(1, {2, 3}), text(20, 2), picture(2, {1, kLongestSpan, kSpan}),
                            picture(3, {3, 3, kSpan}), text(9, 3), picture(4, {2, 4, kSpan})});
  request.prompt.insert(request.prompt.begin() + 8, 77);  // A break between rows.
  const Rows expected = run_reference(program(kTakesPictures), request.prompt, {}, extras_of(request));
  for (const int chunk : {3, 40, 190}) {
    for (const bool exact : {false, true}) {
      SCOPED_TRACE(testing::Message() << chunk << (exact ? " rows, exact" : " rows"));
      EngineLoop loop = start({.pages = {8}, .model = kTakesPictures, .exact = exact, .chunk = chunk});
      expect_reference_logits(loop, request, expected);
    }
  }
}

TEST_P(PromptMedia, EveryRowHasThePositionsThatQwenGivesIt) {
  Request request = asking(
      {text(2, 1), picture(1, {2, 3, kGrid}), text(1, 2), picture(2, {2, 2, kGrid, 2, {0, 5}, kVideoPlaceholder}),
       text(1, 3), picture(3, {1, 2, kGrid, 2, {}, kVideoPlaceholder}), text(1, 4)},
      90);
  request.prompt.insert(request.prompt.end() - 3, 77);  // A time stamp between frames.
  // From transformers' get_rope_index.
  using Place = std::array<int, 3>;
  const std::vector<Place> expected = {
      {0, 0, 0},  {1, 1, 1},    {2, 2, 2},    {2, 2, 3},    {2, 2, 4},    {2, 3, 2},    {2, 3, 3},    {2, 3, 4},
      {5, 5, 5},  {6, 6, 6},    {6, 6, 7},    {6, 7, 6},    {6, 7, 7},    {11, 6, 6},   {11, 6, 7},   {11, 7, 6},
      {11, 7, 7}, {12, 12, 12}, {13, 13, 13}, {13, 13, 14}, {15, 15, 15}, {16, 16, 16}, {16, 16, 17}, {18, 18, 18}};
  std::set<int> passes;
  on_step_ = [&](const Batch& batch) {
    passes.insert(batch.pass);
    for (const Row& row : batch.rows) {
      const Place place = {row.position, row.position_on(RopeAxis::kDown), row.position_on(RopeAxis::kAcross)};
      const int later = row.index - 5;
      EXPECT_EQ(place, row.index < std::ssize(expected) ? expected[row.index] : (Place{later, later, later}));
    }
  };
  for (const std::optional<Traits>& paired : {std::optional<Traits>(), std::optional(Traits())}) {
    EngineLoop loop =
        start({.pages = {3}, .model = kHybridOnAGrid, .drafter = DraftSettings::Source::kModel, .paired = paired});
    std::vector<JobSettings> jobs;
    for (request.seed = 1; request.seed < 3; ++*request.seed) jobs.push_back(resolve(request));
    for (const auto& mailbox : loop.add(std::move(jobs))) EXPECT_GT(read_all(*mailbox).reply.usage.proposed_drafts, 0);
    EXPECT_GT(loop.stats().preemptions, 0);
  }
  EXPECT_THAT(passes, testing::ElementsAre(kMainPass, kDraftPass));
}

TEST_P(PromptMedia, TheSamePictureIsReusedToTheTokenAndAnotherNotAtAll) {
  for (const PictureKind kind : {kPlain, kGrid, kSpan}) {
    SCOPED_TRACE(static_cast<int>(kind));
    const auto about = [&](unsigned seed, const Tokens& question) {
      return asking({text(30, 1), picture(seed, {8, 9, kind}), question});
    };
    Request without = about(1, text(9, 2));
    without.media.clear();
    expect_hits({.pages = {16}, .model = kOnAGrid}, {{about(1, text(9, 2)), 0},
                                                     {about(1, text(9, 2)), 110},
                                                     {about(1, text(9, 3)), 102},
                                                     {about(2, text(9, 2)), 30},
                                                     {without, 30},
                                                     // The last token is always computed, and a span only whole.
                                                     {about(1, {}), kind == kSpan ? 30 : 101}});
  }
}

TEST_P(PromptMedia, StateIsReusedOnlyForTheSamePicture) {
  const auto about = [](unsigned seed, const Tokens& question) {
    return asking({text(3, 1), picture(seed, {8, 9, kGrid}), question});
  };
  const Request small = asking({text(20, 5), picture(3, {1, 2, kGrid}), text(2, 6)});
  const Request other = asking({text(20, 5), picture(4, {1, 2, kGrid}), text(2, 6)});
  expect_hits({.pages = {.pages = 16, .slots = 2, .snapshots = 12}, .model = kHybridOnAGrid},
              {{about(1, text(20, 2)), 0},
               {about(1, joined(text(20, 2), text(9, 3))), 95},
               {about(1, text(20, 4)), 75},
               {about(2, text(20, 2)), 0},
               {small, 0},
               {other, 20}});
}

TEST_P(PromptMedia, RequestsThatArriveTogetherComputeASpanOnce) {
  int embeddings = 0;
  on_step_ = [&](const Batch& batch) { embeddings += static_cast<int>(batch.embeddings.size()); };
  EngineLoop loop = start({.pages = {16}, .model = kTakesPictures, .chunk = 150});
  std::vector<JobSettings> jobs;
  for (const unsigned seed : {2, 3, 4}) {
    jobs.push_back(resolve(asking({text(52, 1), picture(1, {1, kLongestSpan, kSpan}), text(5, seed)})));
  }
  for (const auto& mailbox : loop.add(std::move(jobs))) read_all(*mailbox);
  EXPECT_EQ(embeddings, kLongestSpan);
}

TEST_P(PromptMedia, SpansAndRepliesTakeTurns) {
  for (const bool exact : {false, true}) {
    std::string steps;
    on_step_ = [&](const Batch& batch) {
      steps += batch.embeddings.empty() ? '.' : batch.embeddings.size() == batch.rows.size() ? 'S' : '?';
    };
    EngineLoop loop = start({.pages = {16}, .model = kTakesPictures, .exact = exact, .chunk = kLongestSpan});
    const Media span = picture(1, {1, exact ? 9 : kLongestSpan, kSpan});
    std::vector<JobSettings> jobs;
    jobs.push_back(resolve(asking({text(3, 1)}, 8)));
    jobs.push_back(resolve(asking({text(3, 2), span, span, span}, 1)));
    for (const auto& mailbox : loop.add(std::move(jobs))) read_all(*mailbox);
    EXPECT_EQ(steps, "..S.S.S....");
  }
}

TEST_P(PromptMedia, PenaltiesAndHealingLeaveAPictureAlone) {
  EngineLoop loop = start({.pages = {8}, .model = kTakesPictures});
  Request request = asking({Tokens{9}, picture(1, {5, 8})}, 1);
  request.sampling = {.temperature = 0, .frequency_penalty = -100, .penalty_range = 4};
  request.token_healing = true;
  EXPECT_EQ(reply_to(loop, request).tokens, Tokens{9});
}

TEST_P(PromptMedia, AGeneratedPlaceholderIsAnOrdinaryToken) {
  EngineLoop loop = start({.pages = {8}, .model = kTakesPictures, .drafter = DraftSettings::Source::kNgram});
  Request request = asking({text(3, 1), picture(1, {2, 3}), text(2, 2)}, 8);
  request.sampling.logit_bias = {{kPlaceholder, 100}};
  const Event reply = reply_to(loop, request);
  ASSERT_EQ(reply.tokens, Tokens(8, kPlaceholder));
  expect_reference_logprobs(kTakesPictures, request, reply, extras_of(request));
}

TEST_P(PromptMedia, MediaThatDoNotFitThePromptOrTheModelAreRefused) {
  const auto resolving = [this](Request request, Tokens prompt = {}) {
    if (!prompt.empty()) request.prompt = std::move(prompt);
    return [this, request] { std::ignore = resolve(request); };
  };
  const Media image = picture(1, {1, 2, kGrid});
  const Media video = picture(2, {1, 1, kGrid, 1, {}, kVideoPlaceholder});
  constexpr TokenId kImage = kPlaceholder;
  EXPECT_THAT(resolving(asking({image}), {5, kImage}), throws_with<ArgumentError>("1 placeholders", "have 2 tokens"));
  EXPECT_THAT(resolving(asking({image, Tokens{kImage}})), throws_with<ArgumentError>("3 placeholders"));
  EXPECT_THAT(resolving(asking({image, video}), {kVideoPlaceholder, kImage, kImage}),
              throws_with<ArgumentError>("Token 0", "media 0 comes next", "in the order"));
  EXPECT_THAT(resolving(asking({image}), {kImage, 5, kImage}), throws_with<ArgumentError>("Token 1", "together"));
  EXPECT_THAT(resolving(asking({picture(3, {.embedding = {64, 2}})})),
              throws_with<ArgumentError>("another model", "2 x 64"));
  EXPECT_THAT(resolving(asking({picture(4, {2, kLongestSpan, kSpan})})), throws_with<ArgumentError>("see each other"));
  media_rules_.placeholders = {kImage, kVideoPlaceholder};
  EXPECT_THAT(resolving(asking({image, Tokens{kVideoPlaceholder}})), throws_with<ArgumentError>("3 placeholders"));
  media_rules_ = {};
  EXPECT_THAT(resolving(asking({image})), throws_with<ArgumentError>("only text"));
}

TRELLIQ_ON_EACH_DEVICE(PromptMedia);

using PublicMedia = EngineTest;

TEST_P(PublicMedia, ACursorComputesAgainFromAPictureThatChanges) {
  const Model model = load("qwen3_5");
  const auto image = [&](unsigned seed) {
    return std::vector{picture(seed, {2, 3, kGrid, 1, {}, kPlaceholder, {model.info().hidden_size, 1}})};
  };
  const Tokens tokens = joined(joined({30, 31, 32}, Tokens(6, kPlaceholder)), {33, 34});
  const Cache cache(model, {256});
  const std::vector<float> expected = Engine(model, cache, {.deterministic = true}).logits(tokens, image(2));
  Engine engine(model, cache, {.deterministic = true});
  Cursor cursor(engine);
  const std::size_t width = model.info().vocab_size;
  EXPECT_NE(cursor.new_logits(tokens, image(1)), expected);
  EXPECT_EQ(cursor.new_logits(tokens, image(2)), std::vector(expected.end() - 8 * width, expected.end()));
  EXPECT_EQ(cursor.new_logits(tokens, image(2)).size(), width);
  EXPECT_EQ(cursor.cached_tokens(), 10);
  EXPECT_EQ(cursor.new_logits(tokens).size(), 8 * width);
  EXPECT_THAT([&] { start().logits(tokens, image(1)); }, throws_with<ArgumentError>("only text"));
}

TEST_P(PublicMedia, ACacheLeavesRoomForATowerThatIsNotLoadedYet) {
  EXPECT_THAT([] { Cache(load("qwen3_5"), {2'000'000'000}); }, throws_with<OutOfMemoryError>("the vision tower needs"));
}

TEST_P(PublicMedia, PartsThatAreLoadedAreNotCountedAgain) {
  const Model model = Model::load(fixtures() / "qwen3_5", {.device = GetParam(), .drafter = Drafter::kMtp});
  const std::vector<std::uint8_t> rgb(64 * 64 * 3);
  const Media loads_the_tower = model.encode({64, 64, rgb});
  using testing::HasSubstr;
  using testing::Not;
  EXPECT_THAT([&] { Cache(model, {2'000'000'000}); },
              testing::ThrowsMessage<OutOfMemoryError>(
                  testing::AllOf(HasSubstr("tokens needs"), Not(HasSubstr("weights")), Not(HasSubstr("tower")))));
}

TRELLIQ_ON_EACH_DEVICE(PublicMedia);

TEST(MediaKeys, AreFewAndNeverStandForTwoContentsInAnEra) {
  constexpr TokenId kFirst = kMaxVocabulary;
  MediaKeys keys(2, kFirst + 4);
  const auto keys_of = [&](const std::vector<unsigned>& seeds) {
    std::vector<Media> media;
    media.reserve(seeds.size());
    for (const unsigned seed : seeds) media.push_back(picture(seed, {}));
    return keys.keys_of(media);
  };
  EXPECT_EQ(keys_of({1, 2, 1, 3}), (Tokens{kFirst, kFirst + 1, kFirst, kFirst + 2}));
  EXPECT_EQ(keys_of({1, 2}), (Tokens{kFirst, kFirst + 3}));
  EXPECT_EQ(keys.era(), 0);
  EXPECT_EQ(keys_of({4, 2}), (Tokens{kFirst, kFirst + 1}));
  EXPECT_NE(PrefixIndex::root(0, keys.era()), PrefixIndex::root(0, 0));
}

TEST(MediaKeys, AreNeverGuessed) {
  Tokens guesses(3);
  EXPECT_EQ(guess_from_history(Tokens{1, 2, 3, 4, kMaxVocabulary, 1, 2, 3}, guesses), 1);
  EXPECT_EQ(guess_from_history(Tokens{1, 2, kMaxVocabulary, 1, 2}, guesses), 0);
}

}  // namespace
}  // namespace trelliq::test
