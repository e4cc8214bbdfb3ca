#include "engine/job.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "trelliq/error.hpp"

namespace trelliq {

Job::Job(std::vector<TokenId> prompt, JobSettings settings, std::shared_ptr<Mailbox> mailbox)
    : tokens_(std::move(prompt)),
      settings_(std::move(settings)),
      mailbox_(std::move(mailbox)),
      text_(settings_.stop_strings),
      usage_{.prompt_tokens = static_cast<int>(tokens_.size())} {}

void Job::accept(Sample sample, const Vocabulary& vocabulary) {
  if (std::isnan(sample.logprob)) {
    return fail(std::make_exception_ptr(
        CheckpointError("The model's logits are not finite, so its weights are damaged. Download the model again.")));
  }
  const double elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - submitted_).count();
  if (usage_.generated_tokens++ == 0) usage_.first_token_seconds = elapsed;
  usage_.decode_seconds = elapsed - usage_.first_token_seconds;
  tokens_.push_back(sample.token);

  Event event;
  event.tokens = {sample.token};
  if (settings_.logprobs) event.logprobs = {sample.logprob};
  const bool stop_token = std::ranges::binary_search(settings_.stop_tokens, sample.token);
  if (!stop_token) event.text = text_.append(vocabulary.piece(sample.token));
  if (stop_token || text_.stopped()) {
    event.finish = FinishReason::kStop;
  } else if (usage_.generated_tokens == settings_.max_tokens) {
    event.finish = FinishReason::kLength;
  }
  post(std::move(event));
}

void Job::finish(FinishReason reason) {
  Event event;
  event.finish = reason;
  post(std::move(event));
}

void Job::fail(std::exception_ptr failure) {
  if (!std::exchange(ended_, true)) mailbox_->fail(std::move(failure));
}

void Job::post(Event event) {
  if (ended_) return;
  ended_ = event.finish.has_value();
  if (ended_) event.text += text_.flush();
  event.usage = usage_;
  mailbox_->post(event);
}

}  // namespace trelliq
