#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/draw.hpp"
#include "engine/loop_watch.hpp"
#include "engine/mailbox.hpp"
#include "engine/reply_text.hpp"

namespace trelliq {

/// What a reply reports, and when it ends.
struct ReplyRules {
  int max_tokens = 0;
  std::vector<TokenId> stop_tokens = {};  ///< Sorted.
  std::vector<std::string> stop_strings = {};
  bool logprobs = false;
  int top_logprobs = 0;
  LoopRule loop = {};
  bool special_text = false;
  bool logits = false;
  bool progress = false;
};

/// Makes one request's events. A token is held from when it is drawn until it is released or taken back.
class Reply {
 public:
  Reply(ReplyRules rules, int prompt_tokens, std::shared_ptr<Mailbox> mailbox);

  void start(int cached_tokens);
  /// With `more_to_come`, the prompt goes on after these tokens.
  void count_computed(int tokens, bool more_to_come);
  void count_proposed(int tokens) { usage_.proposed_drafts += tokens; }
  void count_accepted() { ++usage_.accepted_drafts; }
  void score_prompt(const Sample& sample);
  /// `text` must last until the token is released. With `stops`, the reply ends there.
  void hold(const Sample& sample, std::string_view text, bool stops, std::vector<float> logits);
  /// Drops the held tokens beyond this length.
  void rewind(int length);
  /// Reports the tokens up to this length, or up to where the reply ends.
  void release(int length);
  /// Reports all that are held, and ends.
  void finish(FinishReason reason);
  /// The same, with FinishReason::kStop.
  void stop(StopCause cause);
  void fail(std::exception_ptr failure);
  /// The next of the tokens that its reader has forced.
  std::optional<TokenId> take_forced() { return mailbox_->take_forced(); }

  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] JobId id() const { return mailbox_->id(); }
  [[nodiscard]] const ReplyRules& rules() const { return rules_; }

 private:
  struct Held {
    TokenLogprob drawn;
    std::vector<TokenLogprob> top;
    std::string_view text;
    bool stops;
    std::vector<float> logits;
  };

  [[nodiscard]] std::vector<TokenLogprob> top_of(const Sample& sample) const;
  [[nodiscard]] double elapsed() const;
  void report_progress();
  void add_held(int count);
  void post();

  ReplyRules rules_;
  std::shared_ptr<Mailbox> mailbox_;
  ReplyText text_;
  LoopWatch loop_;
  std::vector<Held> held_;
  Event next_;
  Usage usage_;
  std::chrono::steady_clock::time_point submitted_ = std::chrono::steady_clock::now();
  bool ended_ = false;
};

}  // namespace trelliq
