#include "trelliq/bench.hpp"

#include <algorithm>
#include <random>

#include "api/engine_state.hpp"
#include "api/waiting.hpp"
#include "backends/backend.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

/// What benchmarks may do that callers can't.
class Bench {
 public:
  static Generation submit(Engine& engine, Request request, GivenDrafts drafts) {
    return engine.state_->submit(std::move(request), std::move(drafts));
  }
};

namespace {

constexpr int kVerifiedDrafts = 3;

void check_case(const BenchCase& options) {
  const auto within = [](int value, int most) { return value >= 1 && value <= most; };
  if (!within(options.streams, kMaxOutputs) || !within(options.prompt_tokens, kMaxContext / kMaxOutputs) ||
      !within(options.steps, kMaxContext / kMaxOutputs) || options.runs < 1) {
    throw ArgumentError(concat("A benchmark needs 1 to ", kMaxOutputs, " streams, 1 to ", kMaxContext / kMaxOutputs,
                               " prompt tokens and steps, and at least one run."));
  }
}

int reply_tokens(const BenchCase& options) { return options.steps + 1; }

void check_open(const Event& event) {
  if (event.finish == FinishReason::kCancelled) throw Error("The engine was closed during the benchmark.");
}

void check_room(const Engine& engine, const BenchCase& options) {
  if (const int needed = bench_context(options); needed > engine.cache().tokens()) {
    throw ContextError(concat("This case needs a context of ", needed, " tokens, but the cache holds ",
                              engine.cache().tokens(), ". Load the model with a larger context."));
  }
  if (const int length = options.prompt_tokens + reply_tokens(options); length > engine.cache().context()) {
    throw ContextError(concat("Each stream of this case has ", length, " tokens, but the context is ",
                              engine.cache().context(), ". Load the model with a larger context."));
  }
  if (options.streams > engine.cache().max_sequences()) {
    throw ArgumentError(concat("This case has ", options.streams, " streams, but only ", engine.cache().max_sequences(),
                               " run at once. Load the model with a larger max_sequences."));
  }
}

/// How many streams' windows the cache holds at once.
int streams_with_windows(const Engine& engine, const BenchCase& options) {
  const int window = engine.model().info().window;
  if (window == 0) return options.streams;
  const int held = std::min(options.prompt_tokens + options.steps, window + kPageTokens);
  return engine.cache().window_tokens() / round_up(held, kPageTokens);
}

Request random_request(const Engine& engine, int prompt_tokens, int max_tokens) {
  std::mt19937 random(std::random_device{}());
  std::uniform_int_distribution<TokenId> any_token(0, engine.model().info().vocab_size - 1);
  Request request{.max_tokens = max_tokens, .ignore_eos = true};
  // Every value that a model could advise is given, so that all are timed alike.
  request.sampling = {.temperature = 0.6F,
                      .top_k = 20,
                      .top_p = 1,
                      .min_p = 0,
                      .typical_p = 1,
                      .repetition_penalty = 1,
                      .presence_penalty = 0,
                      .frequency_penalty = 0};
  for (int i = 0; i < prompt_tokens; ++i) request.prompt.push_back(any_token(random));
  return request;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

template <class Run>
double median_after_warm_up(int runs, const Run& run) {
  run();
  std::vector<double> seconds(runs);
  std::ranges::generate(seconds, run);
  return median(seconds);
}

double time_decode_step(Engine& engine, const BenchCase& options) {
  std::vector<Request> requests(options.streams);
  std::ranges::generate(requests, [&] { return random_request(engine, options.prompt_tokens, 1); });
  // With their prompts in the cache, the streams start together, and every step is a full one.
  for (Generation& generation : engine.submit(requests)) generation.finish(options.while_waiting);
  for (Request& request : requests) request.max_tokens = reply_tokens(options);
  std::vector<Generation> streams = engine.submit(std::move(requests));
  std::vector<double> steps;
  Usage seen{.generated_tokens = 1};
  while (seen.generated_tokens <= options.steps) {
    const Event event = wait_for_event(streams.front(), options.while_waiting);
    check_open(event);
    const int tokens = event.usage.generated_tokens - seen.generated_tokens;
    for (int i = 0; i < tokens; ++i) steps.push_back((event.usage.decode_seconds - seen.decode_seconds) / tokens);
    seen = event.usage;
  }
  if (engine.model().drafter() == Drafter::kOff) return median(steps);
  // Drafted tokens come in bursts, and some streams get more than others.
  double longest = seen.decode_seconds;
  for (Generation& stream : std::span(streams).subspan(1)) {
    longest = std::max(longest, stream.finish(options.while_waiting).usage.decode_seconds);
  }
  return longest / options.steps;
}

/// Draws one reply plainly, and then again with itself for drafts.
VerifyCost time_verify_step(Engine& engine, const BenchCase& options, int drafts) {
  Request request = random_request(engine, options.prompt_tokens, 1);
  request.seed = 1;
  const auto run = [&](GivenDrafts given) {
    Event reply = Bench::submit(engine, request, std::move(given)).finish(options.while_waiting);
    check_open(reply);
    return reply;
  };
  run({});  // So that both find the prompt in the cache, and have the same bits.
  request.max_tokens = reply_tokens(options);
  const Event plain = run({});
  const Usage drafted = run({plain.tokens, drafts}).usage;
  return {drafts, plain.usage.decode_seconds / options.steps,
          drafted.decode_seconds / (options.steps - drafted.accepted_drafts)};
}

}  // namespace

int bench_context(const BenchCase& options) {
  check_case(options);
  return options.streams * round_up(options.prompt_tokens + reply_tokens(options), kPageTokens);
}

Speed bench_decode(Engine& engine, const BenchCase& options) {
  check_room(engine, options);
  // Streams that a step has no room for would only wait their turn.
  BenchCase running = options;
  running.streams = std::min({options.streams, engine.chunk_tokens(), streams_with_windows(engine, options)});
  const double seconds = median_after_warm_up(options.runs, [&] { return time_decode_step(engine, running); });
  const ModelInfo& info = engine.model().info();
  // Only the device knows how many experts a batch has read.
  if (engine.model().drafter() != Drafter::kOff || (info.experts > 0 && running.streams > 1)) {
    return {running.streams / seconds};
  }
  const int length = options.prompt_tokens + options.steps / 2;
  const std::int64_t cached = length * engine.cache().bytes_per_token() +
                              std::min(length, info.window) * engine.cache().window_bytes_per_token();
  const std::int64_t bytes = info.step_bytes + running.streams * (info.state_bytes + cached);
  return {running.streams / seconds, static_cast<double>(bytes) / seconds};
}

VerifyCost bench_verify(Engine& engine, const BenchCase& options) {
  if (options.streams != 1) throw ArgumentError(concat("Verifying is timed for 1 stream, not ", options.streams, "."));
  check_room(engine, options);
  const int drafts = std::min(kVerifiedDrafts, engine.chunk_tokens() - 1);
  time_verify_step(engine, options, drafts);
  std::vector<double> plain;
  std::vector<double> verify;
  for (int run = 0; run < options.runs; ++run) {
    const VerifyCost cost = time_verify_step(engine, options, drafts);
    plain.push_back(cost.plain_seconds);
    verify.push_back(cost.verify_seconds);
  }
  return {drafts, median(plain), median(verify)};
}

Speed bench_prefill(Engine& engine, const BenchCase& options) {
  check_case(options);
  const double seconds = median_after_warm_up(options.runs, [&] {
    Generation generation = engine.submit(random_request(engine, options.prompt_tokens, 1));
    return wait_for_event(generation, options.while_waiting).usage.first_token_seconds;
  });
  return {options.prompt_tokens / seconds};
}

double copy_bandwidth(const DeviceOptions& options) { return open_backend(options)->copy_bandwidth(); }

}  // namespace trelliq
