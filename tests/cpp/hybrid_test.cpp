// Models with recurrent state: their slots, and the snapshots that let prefixes be reused.

#include "engine/snapshot_plan.hpp"
#include "support/engines.hpp"

namespace trelliq::test {
namespace {

constexpr TokenId kEndOfMessage = 2;

/// Random tokens that end no message.
std::vector<TokenId> words(int count, unsigned seed) {
  std::vector<TokenId> tokens = random_tokens(count, 980, seed);
  for (TokenId& token : tokens) token += 20;
  return tokens;
}

std::vector<TokenId> message(int count, unsigned seed) { return joined(words(count - 1, seed), {kEndOfMessage}); }

class Hybrids : public EngineTest {
 protected:
  static Model hybrid(const char* name = "qwen3_5") {
    return Model::load(fixtures() / name, {.device = GetParam(), .drafter = Drafter::kOff});
  }

  static Engine exact(const Model& model, const CacheOptions& cache = {1024}) {
    return {model, Cache(model, cache), {.deterministic = true}};
  }

  /// Runs a prompt that must skip `cached` tokens, and get the reply that it would in an empty cache.
  static Event expect_hit(Engine& engine, const std::vector<TokenId>& prompt, int cached, int max_tokens = 12) {
    Engine empty = exact(engine.model(), {.context = 1024, .host_bytes = 0, .max_sequences = 1});
    Event reply = run(engine, prompt, max_tokens);
    EXPECT_EQ(reply.usage.cached_tokens, cached);
    expect_same_reply(reply, run(empty, prompt, max_tokens));
    return reply;
  }
};

TEST_P(Hybrids, ConcurrentEqualsSoloAndResumedEqualsFresh) {
  std::vector<Request> requests;
  for (int i = 0; i < 4; ++i) {
    requests.push_back(request_for(40 + 7 * i, 30, i % 2));
    requests.back().top_logprobs = 3;
  }
  for (const char* name : {"qwen3_5", "qwen3_5_moe"}) {
    const Model model = hybrid(name);
    const Cache cache(model, {.context = 192, .max_sequences = 3});
    const EngineStats stats = expect_batched_equals_alone(model, cache, requests);
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_GT(stats.restored_snapshots, 0);
  }
}

TEST_P(Hybrids, ASecondTurnPrefillsOnlyWhatFollowsThePreviousPrompt) {
  for (const char* name : {"qwen3_5", "qwen3_5_moe"}) {
    Engine engine = exact(hybrid(name));
    const std::vector<TokenId> prompt = words(30, 1);
    const Event first = run(engine, prompt, 12);
    // With the reply as it was drawn, the state is still in its slot.
    expect_hit(engine, joined(joined(prompt, first.tokens), words(5, 2)), 41, 2);
    EXPECT_EQ(engine.stats().restored_snapshots, 0);
    // A template may rewrite the reply, and drop the last few tokens of the prompt too.
    expect_hit(engine, joined(prompt, words(9, 3)), 30, 2);
    expect_hit(engine, joined({prompt.begin(), prompt.end() - 4}, words(9, 4)), 26, 2);
  }
}

TEST_P(Hybrids, ASystemPromptARegenerateAndAnEditedMessageAllHit) {
  Engine engine = exact(hybrid());
  const std::vector<TokenId> system = message(20, 1);
  const std::vector<TokenId> history = joined(joined(system, message(12, 2)), message(12, 3));
  const auto asking = [](const std::vector<TokenId>& before, unsigned seed) {
    return joined(joined(before, message(14, seed)), words(3, 9));
  };
  run(engine, asking(history, 4), 12);
  EXPECT_EQ(engine.stats().saved_snapshots, 3);
  expect_hit(engine, asking(history, 4), 60);
  EXPECT_EQ(engine.stats().saved_snapshots, 3);
  expect_hit(engine, asking(history, 5), 44, 2);
  expect_hit(engine, asking(system, 6), 20, 2);
}

TEST_P(Hybrids, TheEndOfAReplyOutlastsItsSlot) {
  Engine engine = exact(hybrid(), {.context = 1024, .max_sequences = 1});
  const Event first = run(engine, words(10, 1), 25);
  run(engine, words(10, 2));
  expect_hit(engine, joined(joined(words(10, 1), first.tokens), words(3, 3)), 34, 2);
}

TEST_P(Hybrids, APlaceWherePromptsPartIsSavedOnceItIsSeen) {
  Engine engine = exact(hybrid());
  const std::vector<TokenId> document = words(70, 1);
  EXPECT_EQ(run(engine, joined(document, words(12, 2)), 1).usage.cached_tokens, 0);
  EXPECT_EQ(run(engine, joined(document, words(12, 3)), 1).usage.cached_tokens, 0);
  expect_hit(engine, joined(document, words(12, 4)), 70, 2);
}

TEST_P(Hybrids, RequestsThatArriveTogetherComputeWhatTheyShareOnce) {
  const Model model = hybrid();
  Engine engine = exact(model);
  std::vector<Request> requests(3, request_for(0, 4));
  for (unsigned i = 0; i < requests.size(); ++i) {
    requests[i].prompt = joined(words(70, 1), words(12, 2 + i));
    requests[i].logprobs = true;
  }
  std::vector<Generation> generations = engine.submit(requests);
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Event reply = generations[i].finish();
    EXPECT_EQ(reply.usage.cached_tokens, i == 0 ? 0 : 70);
    expect_same_reply(reply, exact(model).submit(requests[i]).finish());
  }
}

std::int64_t slot_bytes(const Model& model) {
  return Cache(model, {.context = 64, .max_sequences = 2}).bytes() -
         Cache(model, {.context = 64, .max_sequences = 1}).bytes();
}

TEST_P(Hybrids, SnapshotsStayWithinTheHostsBudget) {
  const Model model = hybrid();
  const std::int64_t slot = slot_bytes(model);
  EXPECT_GE(slot, model.info().state_bytes);
  Engine engine = exact(model, {.context = 1024, .host_bytes = 4 * slot, .max_sequences = 1});
  for (const unsigned seed : {1, 2, 3}) run(engine, words(12, seed), 2);
  EXPECT_EQ(engine.stats().snapshots, 2);
  EXPECT_EQ(engine.stats().used_snapshots, 2);
  expect_hit(engine, words(12, 2), 11, 2);
  expect_hit(engine, words(12, 1), 0, 2);
  expect_hit(engine, words(12, 2), 11, 2);
  expect_hit(engine, words(12, 3), 0, 2);
}

Engine with_snapshots(const Model& model, int snapshots) {
  const std::int64_t slot = slot_bytes(model);
  return {model, Cache(model, {.context = 4096, .host_bytes = 2 * snapshots * slot, .max_sequences = 4})};
}

/// A prompt ends in a header, and one more token that later turns drop.
std::vector<TokenId> asking_after(const std::vector<TokenId>& history) { return joined(history, {10, 11}); }

TEST_P(Hybrids, ChatsThatTakeTurnsKeepHittingInAFullStore) {
  Engine engine = with_snapshots(hybrid(), 10);
  std::vector<std::vector<TokenId>> chats(7);
  for (unsigned turn = 0, seed = 0; turn < 4; ++turn) {
    for (std::vector<TokenId>& chat : chats) {
      const int asked_before = turn == 0 ? 0 : static_cast<int>(chat.size()) + 1;
      if (turn > 0) chat = joined(joined(chat, {10}), message(17, ++seed));
      chat = joined(chat, message(17, ++seed));
      EXPECT_EQ(run(engine, asking_after(chat), 2).usage.cached_tokens, asked_before) << "in turn " << turn;
    }
  }
  EXPECT_EQ(engine.stats().used_snapshots, 10);
}

TEST_P(Hybrids, AnAgentsLoopKeepsItsSystemPromptAndItsStart) {
  Engine engine = with_snapshots(hybrid(), 6);
  const std::vector<TokenId> system = message(20, 1);
  const std::vector<TokenId> task = joined(system, message(17, 2));
  std::vector<TokenId> prompt = asking_after(task);
  for (unsigned round = 0; round < 8; ++round) {
    const int cached = run(engine, prompt, 1).usage.cached_tokens;
    EXPECT_EQ(cached, round == 0 ? 0 : std::ssize(prompt) - 29);
    prompt = asking_after(joined(joined(prompt, message(17, 10 + round)), message(10, 30 + round)));
  }
  EXPECT_EQ(run(engine, asking_after(joined(joined(task, {10}), message(9, 3))), 1).usage.cached_tokens, 38);
  EXPECT_EQ(run(engine, asking_after(joined(system, message(9, 4))), 1).usage.cached_tokens, 20);
}

TEST_P(Hybrids, ABannedStringOfAnyLengthIsTakenBack) {
  Engine engine = exact(hybrid());
  Request request = request_for(9, 24);
  request.logprobs = true;
  const std::string text = engine.submit(request).finish().text;
  for (const auto& [bytes, restores] : {std::pair<std::size_t, bool>(6, false), {text.size() - 20, true}}) {
    request.banned_strings = {text.substr(16, bytes)};
    const std::int64_t restored = engine.stats().restored_snapshots;
    const Event reply = engine.submit(request).finish();
    EXPECT_THAT(reply.text, testing::Not(testing::HasSubstr(request.banned_strings[0])));
    EXPECT_EQ(engine.stats().restored_snapshots - restored, restores ? 2 : 1);  // The prompt's is the first.
    const std::vector<float> logits = engine.logits(joined(request.prompt, reply.tokens));
    const int width = engine.model().info().vocab_size;
    for (int made = 0; made < std::ssize(reply.tokens); ++made) {
      const auto row = logits.begin() + (8 + made) * width;
      EXPECT_NEAR(reply.logprobs[made], log_softmax(Vector(row, row + 1000))[reply.tokens[made]], 1e-4);
    }
  }
}

TEST_P(Hybrids, ACursorStepsAndRewindsWithoutCopies) {
  const Model model = hybrid();
  Engine engine = exact(model);
  Cursor cursor(engine);
  const int width = model.info().vocab_size;
  const std::vector<TokenId> tokens = words(SnapshotPlan::kCursorInterval + 24, 1);
  const std::vector<float> expected = exact(model).logits(tokens);
  const auto expect_at = [&](int length, int cached) {
    const std::vector<float> row = cursor.logits(std::span(tokens).first(length));
    EXPECT_EQ(cursor.cached_tokens(), cached) << "at " << length;
    EXPECT_TRUE(std::equal(row.begin(), row.end(), expected.begin() + (length - 1) * width)) << "at " << length;
  };
  const int start = SnapshotPlan::kCursorInterval + 4;
  expect_at(start, 0);
  for (int length = start + 1; length <= start + 20; ++length) expect_at(length, length - 1);
  expect_at(start + 13, start + 12);
  EXPECT_EQ(engine.stats().saved_snapshots, 1);
  EXPECT_EQ(engine.stats().restored_snapshots, 0);
  expect_at(start + 3, start);
  expect_at(20, 0);
}

TEST_P(Hybrids, NoMoreRunAtOnceThanThereAreSlots) {
  const Model model = hybrid();
  EXPECT_GE(Cache(model, {64}).max_sequences(), 16);
  Engine engine = exact(model, {.context = 512, .max_sequences = 2});
  Request request = request_for(3, 4);
  request.constraint = [&engine](auto) {
    EXPECT_LE(engine.stats().running, 2);
    return Restriction();
  };
  for (Generation& generation : engine.submit(std::vector(5, request))) EXPECT_EQ(generation.finish().tokens.size(), 4);
  EXPECT_THAT([&] { bench_decode(engine, {.streams = 3, .prompt_tokens = 4, .steps = 2}); },
              throws_with<ArgumentError>("3 streams", "max_sequences"));
  EXPECT_THAT([&] { Cache(model, {.max_sequences = 129}); }, throws_with<ArgumentError>("max_sequences", "1 to 128"));
  EXPECT_THAT([&] { Cache(model, {2'000'000'000}); }, throws_with<OutOfMemoryError>("the state of 1 sequence"));
}

TRELLIQ_ON_EACH_DEVICE(Hybrids);

TEST(Snapshots, ALongSequenceIsSavedAtIntervalsWithNoCut) {
  const int interval = SnapshotPlan::kInterval;
  const Job job({.prompt = words(3 * interval, 1), .reply = {.max_tokens = 9}}, nullptr);
  SnapshotPlan plan(job, {}, {}, {});
  EXPECT_EQ(plan.next_mark(), 3 * interval);
  EXPECT_FALSE(plan.take_due(interval - 1));
  EXPECT_EQ(plan.take_due(interval + 5), StatePool::Worth::kSpare);
  EXPECT_FALSE(plan.take_due(2 * interval));
  EXPECT_EQ(plan.take_due(3 * interval), StatePool::Worth::kLatest);
}

TEST(Snapshots, ACursorsLongCallIsSavedNearItsEnd) {
  const Job job({.prompt = words(2000, 1), .first_wanted = 1999, .logits = std::make_shared<std::vector<float>>()},
                nullptr);
  SnapshotPlan plan(job, {}, {}, {});
  ASSERT_EQ(plan.marks().size(), 1);
  EXPECT_EQ(plan.next_mark(), 2000 - SnapshotPlan::kCursorInterval);
}

TEST(Snapshots, SpareOnesGiveWayFirstButNotForEver) {
  StatePool pool(1, 4);
  Batch batch;
  const auto save = [&](unsigned seed) {
    pool.save(0, {0, words(30, seed), 22}, seed < 3 ? StatePool::Worth::kLatest : StatePool::Worth::kSpare);
    pool.add_copies(batch);
  };
  for (unsigned seed = 0; seed < 20; ++seed) save(seed);
  for (unsigned seed = 0; seed < 20; ++seed) {
    EXPECT_EQ(pool.find(0, words(30, seed)).tokens, seed < 3 || seed == 19 ? 30 : 0) << seed;
  }
  EXPECT_EQ(pool.find(0, words(22, 19)).tokens, 22);
  EXPECT_EQ(pool.find(0, words(21, 19)).tokens, 0);
  EXPECT_EQ(pool.find(1, words(30, 19)).tokens, 0);
  for (unsigned seed = 20; seed < 120; ++seed) save(seed);
  EXPECT_EQ(pool.find(0, words(30, 2)).tokens, 0);
}

}  // namespace
}  // namespace trelliq::test
