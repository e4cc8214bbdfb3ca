#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "trelliq/cache.hpp"
#include "trelliq/model.hpp"
#include "trelliq/request.hpp"

namespace trelliq {

class Mailbox;

/// The events of one request. Destroying it cancels the request.
class Generation {
 public:
  Generation(Generation&& other) noexcept = default;
  Generation& operator=(Generation&& other) noexcept;
  ~Generation();

  /// Waits for what was produced since the last call; nothing once the last event has been returned.
  /// Throws if the request failed.
  std::optional<Event> next();
  /// Whether next() would return at once, after waiting up to `timeout` for that.
  [[nodiscard]] bool ready(std::chrono::milliseconds timeout = {}) const;
  /// Waits for the end, and returns all that next() hasn't as one event. `while_waiting` is called at least ten times a
  /// second on the calling thread; an exception from it ends the wait, but not the request.
  Event finish(const std::function<void()>& while_waiting = {});
  /// For event loops: calls `wake` once, as soon as next() or finish() would return at once. That is usually on the
  /// engine's thread, so it must only signal: not block, throw or call the engine. It replaces an earlier one.
  void when_ready(std::function<void()> wake);
  void when_finished(std::function<void()> wake);
  /// Makes these the reply's next tokens, after any that are drawn or forced already, whatever its sampling, constraint
  /// and banned strings say. Stops still apply. An id that the tokenizer lacks fails the request. Safe from any thread.
  void force(std::span<const TokenId> tokens);
  /// Ends the request within a step, with FinishReason::kCancelled. Safe from any thread.
  void cancel();

 private:
  friend class Engine;
  explicit Generation(std::shared_ptr<Mailbox> mailbox);
  std::shared_ptr<Mailbox> mailbox_;
};

constexpr int kMaxDrafts = 7;

struct EngineOptions {
  /// The most tokens in one step. Unset: as many as the device's working memory holds.
  std::optional<int> chunk_tokens = {};
  /// Gives a request the same bits alone or in any batch, from a cached prefix or not. The CPU always does. On a GPU it
  /// makes prompts and large batches much slower.
  bool deterministic = false;
  /// The most drafts for a request in a step, from 0 to kMaxDrafts. A GPU takes no more than 3.
  int max_drafts = 3;
  /// Whether their number follows acceptance and load. If not, a step has as many as there is room for.
  bool adaptive_drafts = true;
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int max_sequences = 0;
  int pages = 0;         ///< Of 64 tokens, on the device.
  int used_pages = 0;    ///< By running requests. The others are free for the next.
  int cached_pages = 0;  ///< Free pages that still hold a prefix.
  int host_pages = 0;
  int used_host_pages = 0;
  // The same for layers with a sliding window, which have pages of their own; 0 if there are none.
  int window_pages = 0;
  int used_window_pages = 0;
  int cached_window_pages = 0;
  int host_window_pages = 0;
  int used_host_window_pages = 0;
  int snapshots = 0;  ///< Of recurrent state: how many the host has room for.
  int used_snapshots = 0;
  // Totals since the engine was made.
  std::int64_t steps = 0;
  std::int64_t preemptions = 0;
  std::int64_t restored_pages = 0;  ///< From the host, of both kinds.
  std::int64_t saved_snapshots = 0;
  std::int64_t restored_snapshots = 0;
  double scheduling_seconds = 0;  ///< The engine thread's time outside the backend, but for waiting.
};

/// Runs requests on its own thread, batching those that overlap and reusing the prefixes of earlier ones. Every method
/// is safe from any thread. Destroying it cancels the requests that are left.
class Engine {
 public:
  Engine(const Model& model, const Cache& cache, const EngineOptions& options = {});
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  /// Throws ArgumentError at once if the request is invalid.
  Generation submit(Request request);
  /// Queues all of them together, or none if one is invalid.
  std::vector<Generation> submit(std::vector<Request> requests);

  /// The logits after each token, row-major [tokens.size(), vocab_size]. `while_waiting` is called at least ten times a
  /// second on the calling thread; an exception from it abandons the work.
  std::vector<float> logits(std::span<const TokenId> tokens, const std::function<void()>& while_waiting = {}) {
    return logits(tokens, {}, while_waiting);
  }
  /// `media` is as in a Request.
  std::vector<float> logits(std::span<const TokenId> tokens, std::span<const Media> media,
                            const std::function<void()>& while_waiting = {});

  [[nodiscard]] EngineStats stats() const;
  /// The most tokens in a step.
  [[nodiscard]] int chunk_tokens() const;
  [[nodiscard]] const Model& model() const;
  [[nodiscard]] const Cache& cache() const;

  struct State;

 private:
  friend class Cursor;
  friend class Bench;
  std::unique_ptr<State> state_;
};

}  // namespace trelliq
