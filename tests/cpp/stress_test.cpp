// The engine's loop under everything at once, on a model small enough for thousands of requests.

#include <algorithm>
#include <atomic>
#include <deque>
#include <random>
#include <thread>

#include "engine/engine_loop.hpp"
#include "engine/paired_runner.hpp"
#include "engine/validation.hpp"
#include "support/devices.hpp"
#include "support/programs.hpp"

namespace trelliq::test {
namespace {

constexpr int kVocabulary = RandomProgram::kTokens;
constexpr int kPages = 7;
constexpr int kDraftersContext = 220;

/// Two layers, so that a cached key depends on the tokens before it. A hybrid has a delta net between them, and a draft
/// pass. Both kinds have the same embedding and head, so one sometimes guesses the other's tokens.
class SmallModel : private RandomProgram {
 public:
  Program build(bool hybrid) && {
    const MatrixId table = add_matrix(plain_matrix(normal({kVocabulary, 32})));
    const MatrixId head = add_matrix(plain_matrix(normal({kVocabulary, 32}, 0.2F)));
    BufferId x = attend(embed(table));
    if (hybrid) x = add(x, delta_net(delta_net_of(x)));
    x = attend(x);
    if (!hybrid) return std::move(*this).finish(linear(select_rows(x), head));

    const HistoryId history = add_history(32);
    const MatrixId join = add_matrix(plain_matrix(normal({32, 64}, 0.05F)));
    const NormWeights norm = norm_weights(32);
    const auto joined = [&](std::optional<BufferId> state) {
      const BufferId before = rms_norm(recall(state, history), norm);
      return linear(concat(rms_norm(embed(table), norm), before), join);
    };
    const BufferId state = rms_norm(x, norm);
    const BufferId keys = joined(state);
    keep(state, history);
    const CacheId cache = cache_keys({keys, keys, rotations(plain_rope(16)), {}, kShape, 0});
    end_pass(linear(select_rows(x), head));
    const BufferId guess = rms_norm(attend(joined(std::nullopt), cache), norm);
    keep(guess, history);
    return std::move(*this).finish(linear(select_rows(guess), head));
  }

 private:
  static constexpr AttentionShape kShape = {1, 1, 32, 0.2F};

  BufferId attend(BufferId x, std::optional<CacheId> cache = {}) {
    op::Attention operation{};
    operation.shape = kShape;
    operation.rotations = rotations(plain_rope(16));
    operation.q = operation.k = operation.v = rms_norm(x, norm_weights(32));
    return add(x, attention(operation, cache));
  }

  op::DeltaNet delta_net_of(BufferId x) {
    op::DeltaNet net{};
    net.shape = {1, 1, 32, 32, 4};
    const BufferId in = linear(rms_norm(x, norm_weights(32)), add_matrix(plain_matrix(normal({128, 32}, 0.2F))));
    net.q = net.a = {in, 0, 32};
    net.k = net.b = {in, 32, 32};
    net.v = {in, 64, 32};
    net.z = {in, 96, 32};
    net.conv = add_vector(normal({net.shape.channels(), 4}, 0.5F));
    net.a_log = add_vector(float_tensor({-4}, {1}));  // It forgets slowly.
    net.dt_bias = add_vector(float_tensor({0}, {1}));
    net.norm = norm_weights(32);
    return net;
  }
};

/// What a run is made of, besides its requests.
struct Rig {
  PageOptions pages = {kPages};
  bool ahead = true;
  bool hybrid = false;
  DraftSettings::Source drafter = DraftSettings::Source::kNone;
  std::optional<bool> paired = {};  ///< If a separate model drafts, whether that is a hybrid.
  bool adaptive = false;
};

/// Lets the CPU be driven as a GPU is, a step ahead, and fails a step on request.
class TestRunner final : public Runner {
 public:
  TestRunner(std::unique_ptr<Runner> runner, bool ahead, std::atomic<bool>& fail)
      : runner_(std::move(runner)), ahead_(ahead), fail_(fail) {}

  [[nodiscard]] bool queues() const override { return ahead_; }
  void submit(const Batch& batch) override {
    if (fail_.exchange(false)) throw DeviceError("The step failed.");
    for (const Row& row : batch.rows) {
      const bool folds = row.fold_to > 0;
      if (row.folded > std::min(row.index, row.fold_to) || (folds && row.index >= row.fold_to + kRewindTokens)) {
        ADD_FAILURE() << "Row " << row.index << " folds from " << row.folded << " to " << row.fold_to;
      }
    }
    runner_->submit(batch);
  }
  void draw(std::span<const Draw> draws) override { runner_->draw(draws); }
  std::span<const Sample> collect() override { return runner_->collect(); }

 private:
  std::unique_ptr<Runner> runner_;
  bool ahead_;
  std::atomic<bool>& fail_;
};

struct Outcome {
  Event reply;
  std::string error;
  std::size_t held = 3;  ///< The most tokens that a banned string can hold back.
};

Outcome read_all(Mailbox& mailbox) {
  while (!mailbox.wait(Mailbox::Until::kEnded, std::chrono::seconds(1))) {
  }
  Outcome outcome;
  try {
    while (const std::optional<Event> event = mailbox.take()) outcome.reply = *event;
  } catch (const std::exception& error) {
    outcome.error = error.what();
  }
  return outcome;
}

Request random_request(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Request request = {.prompt = random_tokens(below(200), kVocabulary, below(5)),
                     .max_tokens = below(4) == 0 ? below(90) : below(10),
                     .sampling = {.temperature = 1},
                     .seed = random(),
                     .logprobs = true,
                     .prompt_logprobs = below(30) == 0,
                     .top_logprobs = below(3)};
  for (int own = 1 + below(below(4) == 0 ? 100 : 4); own > 0; --own) request.prompt.push_back(below(kVocabulary));
  if (below(4) == 0) request.sampling = {.top_k = 30, .repetition_penalty = 1.5F, .dry = {1}, .adaptive_p = {0.2F}};
  if (below(4) == 0) request.stop_strings = {"ab", "cc"};
  if (below(4) == 0) request.banned_strings = {"aD", "bec", "ff"};
  if (below(8) == 0) {
    request.max_tokens = 30;
    // With so few tokens n-grams match, and a long string is soon spelled.
    request.sampling.logit_bias = {{0, 30}, {3, 27}};
    request.banned_strings = {std::string(11, 'a')};
  }
  request.token_healing = !request.prompt_logprobs && below(6) == 0;
  if (below(4) != 0) return request;
  request.constraint = [throws_at = below(20), stalls = below(25) == 0](std::span<const TokenId> reply) {
    if (std::ssize(reply) == throws_at) throw std::runtime_error("The callback threw.");
    if (stalls && reply.size() == 1) std::this_thread::sleep_for(2 * ConstraintPool::kMostPatience);
    return Restriction{.allowed = std::vector(5, reply.size() % 2 == 0 ? 0x55555555U : ~0U),
                       .finished = reply.size() == 12};
  };
  return request;
}

/// Whether nothing in it changes a draw in a way that a drafter can't foresee.
bool is_plain(const Request& request) {
  return !request.constraint && !request.sampling.repetition_penalty && !request.token_healing &&
         request.stop_strings.empty() && request.banned_strings.empty();
}

class Stress : public OnEveryBackend {
 protected:
  void SetUp() override {
    OnEveryBackend::SetUp();
    if (IsSkipped()) return;
    for (int token = 0; token < kVocabulary; ++token) {
      vocabulary_.pieces.push_back(std::string(1, "abcdefg"[token % 7]) +
                                   (token % 3 == 0 ? "" : std::string(1, "abcde"[token % 5])));
    }
    info_.vocab_size = kVocabulary;
    for (const int hybrid : {0, 1}) weights_.at(hybrid) = backend().load(programs_.at(hybrid), {});
  }

  /// With steps no larger than deterministic mode's.
  EngineLoop start(const Rig& rig) {
    const Footprint footprint = backend().footprint(programs_[0]);
    const int max_rows = std::min(footprint.invariant_rows, 100);
    const auto model = [&](bool hybrid, std::unique_ptr<PageStore>& store) {
      if (!store) store = weights_.at(hybrid ? 1 : 0)->make_pages(rig.pages);
      return PairedModel{std::make_unique<TestRunner>(store->make_runner({max_rows, kVocabulary}), rig.ahead, fail_),
                         hybrid, kVocabulary, kDraftersContext};
    };
    const int depth = rig.drafter == DraftSettings::Source::kNone ? 0 : std::min(footprint.invariant_rows - 1, 5);
    const bool keeps_state = rig.hybrid || rig.paired.value_or(false);
    PairedModel target = model(rig.hybrid, store_);
    return {rig.paired ? pair_runners(std::move(target), model(*rig.paired, draft_store_)) : std::move(target.runner),
            {.pages = rig.pages.pages,
             .host_pages = rig.pages.host_pages,
             .max_rows = max_rows,
             .variant = [](int) { return 0; },
             .slots = rig.pages.slots,
             .keeps_state = keeps_state,
             .snapshots = keeps_state ? rig.pages.snapshots : 0,
             .end_tokens = {1, 2, 3},
             .drafting = {rig.drafter, depth, rig.adaptive, false, kDraftersContext, footprint.bands}},
            SamplerTables(vocabulary_, kVocabulary, {})};
  }

  std::shared_ptr<Mailbox> submit(EngineLoop& loop, const Request& request) const {
    std::vector<JobSettings> jobs;
    jobs.push_back(resolve_request(request, "the prompt", info_, vocabulary_, kPages * kPageTokens));
    return loop.add(std::move(jobs)).front();
  }

  static void expect_same(const Outcome& actual, const Outcome& solo) {
    const Event& reply = actual.reply;
    if (reply.finish == FinishReason::kCancelled) {
      // Tokens that a banned string would have taken back may end it.
      const auto sure = std::min(reply.tokens.size() - std::min<std::size_t>(reply.tokens.size(), solo.held),
                                 solo.reply.tokens.size());
      ASSERT_TRUE(std::equal(reply.tokens.begin(), reply.tokens.begin() + sure, solo.reply.tokens.begin()));
      return;
    }
    ASSERT_EQ(actual.error, solo.error);
    ASSERT_EQ(reply.tokens, solo.reply.tokens);
    ASSERT_EQ(reply.logprobs, solo.reply.logprobs);
    ASSERT_EQ(reply.top_logprobs, solo.reply.top_logprobs);
    ASSERT_EQ(reply.prompt_logprobs, solo.reply.prompt_logprobs);
    ASSERT_EQ(reply.text, solo.reply.text);
    ASSERT_EQ(reply.finish, solo.reply.finish);
  }

  /// One client: it keeps a dozen requests in flight, and cancels some.
  void run_client(EngineLoop& loop, unsigned seed, const std::vector<Request>& requests,
                  const std::vector<Outcome>& solos) {
    std::mt19937 random(seed);
    std::deque<std::pair<std::size_t, std::shared_ptr<Mailbox>>> open;
    for (int left = 5 * static_cast<int>(requests.size()) / 2; left > 0 || !open.empty();) {
      for (; left > 0 && open.size() < 12; --left) {
        const std::size_t which = random() % requests.size();
        open.emplace_back(which, submit(loop, requests[which]));
      }
      if (random() % 6 == 0) open[random() % open.size()].second->cancel();
      const Outcome outcome = read_all(*open.front().second);
      ASSERT_NO_FATAL_FAILURE(expect_same(outcome, solos[open.front().first])) << "request " << open.front().first;
      cached_tokens_ += outcome.reply.usage.cached_tokens;
      accepted_drafts_ += outcome.reply.usage.accepted_drafts;
      if (is_plain(requests[open.front().first])) {
        plain_rejections_ += outcome.reply.usage.proposed_drafts - outcome.reply.usage.accepted_drafts;
      }
      open.pop_front();
    }
  }

  /// Each of `distinct` requests is made about ten times.
  void run(const Rig& rig, int distinct) {
    std::mt19937 random(rig.pages.host_pages);  // NOLINT(*-msc*, bugprone-random-generator-seed): tests repeat.
    std::vector<Request> requests;
    std::vector<Outcome> solos;
    for (int i = 0; i < distinct; ++i) {
      EngineLoop fresh = start({rig.pages, GetParam().device == "cuda", rig.hybrid});
      solos.push_back(read_all(*submit(fresh, requests.emplace_back(random_request(random)))));
      if (requests.back().banned_strings.size() == 1) solos.back().held = requests.back().banned_strings[0].size();
    }
    EXPECT_GT(std::ranges::count(solos, "The callback threw.", &Outcome::error), distinct / 40);

    EngineLoop loop = start(rig);
    // With a GPU's four rows a step few requests run at once, so one round may pass without a preemption.
    for (unsigned round = 0; round < 10 && loop.stats().preemptions == 0; ++round) {
      std::array<std::jthread, 4> clients;
      for (unsigned seed = 0; seed < clients.size(); ++seed) {
        clients.at(seed) = std::jthread([&, round, seed] { run_client(loop, 4 * round + seed, requests, solos); });
      }
    }
    const EngineStats stats = loop.stats();
    EXPECT_EQ(stats.used_pages, 0);
    EXPECT_EQ(stats.running + stats.waiting, 0);
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_GT(cached_tokens_, 50 * distinct);
    EXPECT_EQ(stats.restored_pages > 0, rig.pages.host_pages > 0);
    EXPECT_EQ(stats.restored_snapshots > 0, rig.pages.snapshots > 0);
    EXPECT_EQ(accepted_drafts_ > 0, rig.drafter != DraftSettings::Source::kNone);
  }

  std::array<Program, 2> programs_ = {SmallModel().build(false), SmallModel().build(true)};
  Vocabulary vocabulary_;
  ModelInfo info_;
  std::array<std::unique_ptr<Weights>, 2> weights_;
  std::unique_ptr<PageStore> store_;
  std::unique_ptr<PageStore> draft_store_;
  std::atomic<std::int64_t> accepted_drafts_ = 0;
  std::atomic<std::int64_t> plain_rejections_ = 0;
  std::atomic<bool> fail_ = false;
  std::atomic<std::int64_t> cached_tokens_ = 0;
};

TEST_P(Stress, EachReplyEqualsItsSoloReplyAStepAhead) { run({{kPages, {}, 12}}, 200); }

TEST_P(Stress, EachReplyEqualsItsSoloReplyInASmallCacheType) {
  run({.pages = {kPages, CacheFormat::parse("k6v3"), 0}, .ahead = false}, 100);
}

TEST_P(Stress, EachReplyEqualsItsSoloReplyWithStateAndMtp) {
  run({.pages = {kPages, {}, 13, 5, 12}, .hybrid = true, .drafter = DraftSettings::Source::kModel, .adaptive = true},
      50);
}

TEST_P(Stress, EachReplyEqualsItsSoloReplyWithStateAndNgrams) {
  run({.pages = {kPages, {}, 14, 3, 12}, .hybrid = true, .drafter = DraftSettings::Source::kNgram}, 50);
}

TEST_P(Stress, EachReplyEqualsItsSoloReplyWithAHybridDrafter) {
  run({.pages = {kPages, {}, 13, 4, 12}, .drafter = DraftSettings::Source::kModel, .paired = true}, 50);
}

// A wrong draft would show that the two caches had come apart.
TEST_P(Stress, ADrafterKeepsUpWithItsTarget) {
  run({.pages = {kPages, {}, 14, 3, 12}, .hybrid = true, .drafter = DraftSettings::Source::kModel, .paired = true}, 50);
  EXPECT_EQ(plain_rejections_, 0);
}

TEST_P(Stress, AFailedStepEndsOnlyTheRequestsThatHadStarted) {
  EngineLoop loop = start({});
  Request request = {.prompt = random_tokens(300, kVocabulary, 1), .max_tokens = 9, .seed = 1};
  const Outcome expected = read_all(*submit(loop, request));
  Request doomed = {.prompt = random_tokens(300, kVocabulary, 2), .constraint = [this](auto reply) {
                      if (reply.size() == 3) fail_ = true;
                      return Restriction();
                    }};
  const auto first = submit(loop, doomed);
  const auto second = submit(loop, request);
  EXPECT_EQ(read_all(*first).error, "The step failed.");
  expect_same(read_all(*second), expected);
  EXPECT_EQ(loop.stats().used_pages, 0);
}

TRELLIQ_ON_EACH_DEVICE(Stress);

}  // namespace
}  // namespace trelliq::test
