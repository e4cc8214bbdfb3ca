#include "engine/reply.hpp"

#include <algorithm>
#include <utility>

namespace trelliq {

Reply::Reply(ReplyRules rules, int prompt_tokens, std::shared_ptr<Mailbox> mailbox)
    : rules_(std::move(rules)),
      mailbox_(std::move(mailbox)),
      text_(std::exchange(rules_.stop_strings, {})),
      usage_{.prompt_tokens = prompt_tokens} {}

std::vector<TokenLogprob> Reply::top_of(const Sample& sample) const {
  const std::span top(sample.top, rules_.top_logprobs);
  return {top.begin(), std::ranges::find(top, kNoToken, &TokenLogprob::token)};
}

void Reply::score_prompt(const Sample& sample) {
  next_.prompt_logprobs.push_back(sample.logprob);
  if (rules_.top_logprobs > 0) next_.prompt_top_logprobs.push_back(top_of(sample));
}

void Reply::hold(const Sample& sample, std::string_view text, bool stops) {
  held_.push_back({{sample.token, sample.logprob}, top_of(sample), text, stops});
}

void Reply::rewind(int length) { held_.resize(length - usage_.generated_tokens); }

void Reply::add_held(int count) {
  const double elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - submitted_).count();
  for (Held& token : std::span(held_).first(count)) {
    if (usage_.generated_tokens++ == 0) usage_.first_token_seconds = elapsed;
    usage_.decode_seconds = elapsed - usage_.first_token_seconds;
    next_.tokens.push_back(token.drawn.token);
    if (rules_.logprobs) next_.logprobs.push_back(token.drawn.logprob);
    if (rules_.top_logprobs > 0) next_.top_logprobs.push_back(std::move(token.top));
    if (!token.stops) next_.text += text_.append(token.text);
    if (token.stops || text_.stopped()) {
      next_.finish = FinishReason::kStop;
      break;
    }
  }
  held_.erase(held_.begin(), held_.begin() + count);
}

void Reply::release(int length) {
  if (length == usage_.generated_tokens) return;
  add_held(length - usage_.generated_tokens);
  post();
}

void Reply::finish(FinishReason reason) {
  if (ended_) return;
  next_.finish = reason;
  add_held(static_cast<int>(held_.size()));
  post();
}

void Reply::fail(std::exception_ptr failure) {
  if (!std::exchange(ended_, true)) mailbox_->fail(std::move(failure));
}

void Reply::post() {
  ended_ = next_.finish.has_value();
  if (ended_) next_.text += text_.flush();
  next_.usage = usage_;
  mailbox_->post(std::exchange(next_, {}));
}

}  // namespace trelliq
