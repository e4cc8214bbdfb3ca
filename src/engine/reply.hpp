#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/draw.hpp"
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
};

/// Makes one request's events. A token is held from when it is drawn until it is released or taken back.
class Reply {
 public:
  Reply(ReplyRules rules, int prompt_tokens, std::shared_ptr<Mailbox> mailbox);

  void count_cached(int tokens) { usage_.cached_tokens = tokens; }
  void count_proposed(int tokens) { usage_.proposed_drafts += tokens; }
  void count_accepted() { ++usage_.accepted_drafts; }
  void score_prompt(const Sample& sample);
  /// `text` must last until the token is released. With `stops`, the reply ends there.
  void hold(const Sample& sample, std::string_view text, bool stops);
  /// Drops the held tokens beyond this length.
  void rewind(int length);
  /// Reports the tokens up to this length, or up to where the reply ends.
  void release(int length);
  /// Reports all that are held, and ends.
  void finish(FinishReason reason);
  void fail(std::exception_ptr failure);

  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] JobId id() const { return mailbox_->id(); }
  [[nodiscard]] const ReplyRules& rules() const { return rules_; }

 private:
  struct Held {
    TokenLogprob drawn;
    std::vector<TokenLogprob> top;
    std::string_view text;
    bool stops;
  };

  [[nodiscard]] std::vector<TokenLogprob> top_of(const Sample& sample) const;
  void add_held(int count);
  void post();

  ReplyRules rules_;
  std::shared_ptr<Mailbox> mailbox_;
  ReplyText text_;
  std::vector<Held> held_;
  Event next_;
  Usage usage_;
  std::chrono::steady_clock::time_point submitted_ = std::chrono::steady_clock::now();
  bool ended_ = false;
};

}  // namespace trelliq
