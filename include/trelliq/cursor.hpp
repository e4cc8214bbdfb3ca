#pragma once

#include <functional>
#include <span>
#include <vector>

#include "trelliq/engine.hpp"

namespace trelliq {

/// Logits for a sequence that grows, shrinks or changes from call to call: what constraint libraries build on. Only
/// what follows the longest prefix in the cache is computed. Between calls it holds no pages, so it never keeps other
/// requests waiting. It is for one thread at a time, and must not outlive its engine.
class Cursor {
 public:
  explicit Cursor(Engine& engine) : engine_(engine.state_.get()) {}

  /// The logits after the last token. `while_waiting` and `media` are as for Engine::logits.
  std::vector<float> logits(std::span<const TokenId> tokens, std::span<const Media> media,
                            const std::function<void()>& while_waiting = {});
  std::vector<float> logits(std::span<const TokenId> tokens, const std::function<void()>& while_waiting = {}) {
    return logits(tokens, {}, while_waiting);
  }
  /// A row for each token that follows the prefix shared with the previous call, and at least the last.
  std::vector<float> new_logits(std::span<const TokenId> tokens, std::span<const Media> media,
                                const std::function<void()>& while_waiting = {});
  std::vector<float> new_logits(std::span<const TokenId> tokens, const std::function<void()>& while_waiting = {}) {
    return new_logits(tokens, {}, while_waiting);
  }

  /// The tokens that the latest call didn't have to compute.
  [[nodiscard]] int cached_tokens() const { return cached_tokens_; }

 private:
  std::vector<float> logits_from(int first, std::span<const TokenId> tokens, std::span<const Media> media,
                                 const std::function<void()>& while_waiting);

  Engine::State* engine_;
  std::vector<TokenId> tokens_;
  std::vector<Media> media_;
  int cached_tokens_ = 0;
};

}  // namespace trelliq
