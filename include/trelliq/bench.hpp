#pragma once

#include <functional>

#include "trelliq/engine.hpp"
#include "trelliq/model.hpp"

namespace trelliq {

struct Speed {
  double tokens_per_second = 0;
  /// Weights, cache and state that the steps had to read. Only for plain decoding, and with experts only for one
  /// stream.
  double bytes_per_second = 0;
};

struct VerifyCost {
  int drafts = 0;
  double plain_seconds = 0;   ///< A step of one token.
  double verify_seconds = 0;  ///< A step of that token and the drafts, with all its draws but without a drafter.
};

struct BenchCase {
  int streams = 1;
  int prompt_tokens = 128;
  int steps = 64;  ///< Decode steps timed in a run.
  int runs = 3;    ///< The result is their median, after one run to warm up.
  /// Called at least ten times a second on the calling thread; an exception from it abandons the case.
  std::function<void()> while_waiting = {};
};

/// Streams over the median step time, after random prompts, at temperature 0.6 and top-k 20. If the engine drafts, the
/// mean time of a token stands for a step's.
/// Throws ContextError if the cache holds fewer than bench_context() tokens, or a stream outgrows its context.
Speed bench_decode(Engine& engine, const BenchCase& options);

/// For one stream, with three drafts that are all right, or as many as the engine's steps hold.
VerifyCost bench_verify(Engine& engine, const BenchCase& options);

/// Prompt length over the time to the first token, for one random prompt.
Speed bench_prefill(Engine& engine, const BenchCase& options);

/// The context that a case needs.
int bench_context(const BenchCase& options);

/// Bytes read plus bytes written a second in a large copy within the device's memory.
double copy_bandwidth(const DeviceOptions& options);

}  // namespace trelliq
