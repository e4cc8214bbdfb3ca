// The engine's loop under everything at once, on a model small enough for thousands of requests.

#include <algorithm>
#include <atomic>
#include <deque>
#include <random>
#include <thread>

#include "engine/engine_loop.hpp"
#include "engine/validation.hpp"
#include "support/devices.hpp"
#include "support/programs.hpp"

namespace trelliq::test {
namespace {

constexpr int kVocabulary = RandomProgram::kTokens;
constexpr int kPages = 7;

/// Two layers, so that a cached key depends on the tokens before it.
Program small_model() {
  RandomProgram program;
  BufferId x = program.input(32);
  for (int layer = 0; layer < 2; ++layer) {
    op::Attention attention{};
    attention.shape = {1, 1, 32, 0.2F};
    attention.rotations = program.rotations(plain_rope(16));
    attention.q = attention.k = attention.v = program.rms_norm(x, program.norm_weights(32));
    x = program.add(x, program.attention(attention));
  }
  const BufferId selected = program.select_rows(x);
  const BufferId logits =
      program.linear(selected, program.add_matrix(plain_matrix(program.normal({kVocabulary, 32}, 0.2F))));
  return std::move(program).finish(logits);
}

/// Lets the CPU be driven as a GPU is, a step ahead, and fails a step on request.
class TestRunner final : public Runner {
 public:
  TestRunner(std::unique_ptr<Runner> runner, bool ahead, std::atomic<bool>& fail)
      : runner_(std::move(runner)), ahead_(ahead), fail_(fail) {}

  [[nodiscard]] bool queues() const override { return ahead_; }
  void submit(const Batch& batch) override {
    if (fail_.exchange(false)) throw DeviceError("The step failed.");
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
    weights_ = backend().load(program_, {});
  }

  /// With steps no larger than deterministic mode's.
  EngineLoop start(PageStore& store, const PageOptions& pages, bool ahead) {
    const int max_rows = std::min(backend().footprint(program_).invariant_rows, 100);
    return {std::make_unique<TestRunner>(store.make_runner({max_rows, kVocabulary}), ahead, fail_),
            {pages.pages, pages.host_pages, max_rows, [](int) { return 0; }},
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
      const auto sure =
          std::min(reply.tokens.size() - std::min<std::size_t>(reply.tokens.size(), 3), solo.reply.tokens.size());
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
    for (int left = 500; left > 0 || !open.empty();) {
      for (; left > 0 && open.size() < 12; --left) {
        const std::size_t which = random() % requests.size();
        open.emplace_back(which, submit(loop, requests[which]));
      }
      if (random() % 6 == 0) open[random() % open.size()].second->cancel();
      const Outcome outcome = read_all(*open.front().second);
      ASSERT_NO_FATAL_FAILURE(expect_same(outcome, solos[open.front().first])) << "request " << open.front().first;
      cached_tokens_ += outcome.reply.usage.cached_tokens;
      open.pop_front();
    }
  }

  void run(const PageOptions& pages, bool ahead) {
    std::mt19937 random(pages.host_pages);  // NOLINT(*-msc*, bugprone-random-generator-seed): tests repeat.
    const auto store = weights_->make_pages(pages);
    std::vector<Request> requests;
    std::vector<Outcome> solos;
    for (int i = 0; i < 200; ++i) {
      EngineLoop fresh = start(*store, pages, GetParam().device == "cuda");
      solos.push_back(read_all(*submit(fresh, requests.emplace_back(random_request(random)))));
    }
    EXPECT_GT(std::ranges::count(solos, "The callback threw.", &Outcome::error), 5);

    EngineLoop loop = start(*store, pages, ahead);
    {
      std::array<std::jthread, 4> clients;
      for (unsigned seed = 0; seed < clients.size(); ++seed) {
        clients.at(seed) = std::jthread([&, seed] { run_client(loop, seed, requests, solos); });
      }
    }
    const EngineStats stats = loop.stats();
    EXPECT_EQ(stats.used_pages, 0);
    EXPECT_EQ(stats.running + stats.waiting, 0);
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_GT(cached_tokens_, 10000);
    EXPECT_EQ(stats.restored_pages > 0, pages.host_pages > 0);
  }

  Program program_ = small_model();
  Vocabulary vocabulary_;
  ModelInfo info_;
  std::unique_ptr<Weights> weights_;
  std::atomic<bool> fail_ = false;
  std::atomic<std::int64_t> cached_tokens_ = 0;
};

TEST_P(Stress, EachReplyEqualsItsSoloReplyAStepAhead) { run({kPages, {}, 12}, true); }

TEST_P(Stress, EachReplyEqualsItsSoloReplyInASmallCacheType) { run({kPages, CacheFormat::parse("k6v3"), 0}, false); }

TEST_P(Stress, AFailedStepEndsOnlyTheRequestsThatHadStarted) {
  const PageOptions pages = {kPages};
  const auto store = weights_->make_pages(pages);
  EngineLoop loop = start(*store, pages, true);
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
