#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "backends/batch.hpp"
#include "checkpoint/vocabulary.hpp"
#include "engine/mailbox.hpp"
#include "engine/reply_text.hpp"

namespace trelliq {

/// A request after validation, with its defaults filled in.
struct JobSettings {
  int max_tokens = 0;
  DrawSettings sampling = {};
  std::uint64_t seed = 0;
  std::vector<TokenId> stop_tokens = {};  ///< Sorted.
  std::vector<std::string> stop_strings = {};
  bool logprobs = false;
  /// If set, the job draws nothing and fills this with the logits after each prompt token.
  std::shared_ptr<std::vector<float>> logits = {};
};

/// One request's tokens and its reply. Only the engine's thread uses it.
class Job {
 public:
  Job(std::vector<TokenId> prompt, JobSettings settings, std::shared_ptr<Mailbox> mailbox);

  /// Applies the stop rules to a drawn token, and reports it.
  void accept(Sample sample, const Vocabulary& vocabulary);
  void finish(FinishReason reason);
  void fail(std::exception_ptr failure);

  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] bool cancelled() const { return mailbox_->cancelled(); }
  [[nodiscard]] const JobSettings& settings() const { return settings_; }
  /// The prompt, then the reply.
  [[nodiscard]] const std::vector<TokenId>& tokens() const { return tokens_; }
  [[nodiscard]] int prompt_tokens() const { return usage_.prompt_tokens; }

 private:
  void post(Event event);

  std::vector<TokenId> tokens_;
  JobSettings settings_;
  std::shared_ptr<Mailbox> mailbox_;
  ReplyText text_;
  Usage usage_;
  std::chrono::steady_clock::time_point submitted_ = std::chrono::steady_clock::now();
  bool ended_ = false;
};

}  // namespace trelliq
