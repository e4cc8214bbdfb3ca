#include "engine/job.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "trelliq/error.hpp"

namespace trelliq {
namespace {

void forbid(std::vector<std::uint32_t>& mask, TokenId token) {
  if (token / 32 < std::ssize(mask)) mask[token / 32] &= ~(1U << token % 32);
}

std::string_view spelling(TokenId token, const Vocabulary& vocabulary) {
  for (const auto& [text, special] : vocabulary.special_tokens) {
    if (special == token) return text;
  }
  return {};
}

}  // namespace

Job::Job(JobSettings settings, std::shared_ptr<Mailbox> mailbox)
    : settings_(std::move(settings)),
      tokens_(std::move(settings_.prompt)),
      prompt_tokens_(length()),
      first_wanted_(settings_.first_wanted),
      reply_(std::move(settings_.reply), prompt_tokens_ + (settings_.healed ? 1 : 0), std::move(mailbox)),
      sampler_(std::move(settings_.sampling)),
      banned_(std::exchange(settings_.banned_strings, {})) {}

int Job::limit() const { return settings_.logits ? prompt_tokens_ : prompt_tokens_ + reply_.rules().max_tokens - 1; }

int Job::final_tokens() const {
  return media().boundary(std::min(first_wanted_, prompt_tokens_ + banned_.settled() - 1));
}

Constraint Job::take_constraint() { return std::exchange(settings_.constraint, nullptr); }

Draw Job::report_on(int index, const SamplerTables& tables) const {
  Draw draw;
  if (settings_.logits) {
    draw.values = settings_.logits->data() + std::int64_t{index - settings_.first_wanted} * tables.vocab_size;
  } else {
    draw.choice = Choice::kGiven;
    draw.given = is_media_key(tokens_[index + 1]) ? media().placeholder_at(index + 1) : tokens_[index + 1];
    draw.top_count = reply_.rules().top_logprobs;
  }
  return draw;
}

/// Narrows `allowed_`, which stays empty if every token is allowed.
void Job::restrict_tokens(const SamplerTables& tables) {
  const bool heals = settings_.healed && generated().empty();
  const bool too_short = std::ssize(generated()) < settings_.min_tokens;
  if (allowed_.empty() && !heals && !too_short && banned_.blocked().empty()) return;
  allowed_.resize(mask_words(tables.drawable), allowed_.empty() ? ~0U : 0U);
  for (TokenId padding = tables.drawable; padding % 32 != 0; ++padding) forbid(allowed_, padding);
  for (const TokenId token : banned_.blocked()) forbid(allowed_, token);
  for (TokenId token = 0; heals && token < tables.drawable; ++token) {
    if (!tables.vocabulary.piece(token).starts_with(tables.vocabulary.piece(*settings_.healed)))
      forbid(allowed_, token);
  }
  if (!too_short) return;
  std::vector<std::uint32_t> going_on = allowed_;
  for (const TokenId token : reply_.rules().stop_tokens) forbid(going_on, token);
  if (std::ranges::any_of(going_on, [](std::uint32_t word) { return word != 0; })) allowed_ = std::move(going_on);
}

void Job::force(Draw& draw, TokenId token, const SamplerTables& tables) {
  check_tokens({&token, 1}, tables.drawable, "the forced tokens");
  allowed_.assign(mask_words(tables.drawable), 0);
  allowed_[token / 32] = 1U << token % 32;
  draw.allowed = allowed_.data();
  draw.choice = Choice::kBest;
}

std::optional<Draw> Job::next_draw(Restriction restriction, SamplerTables& tables) {
  Draw draw;
  draw.top_count = reply_.rules().top_logprobs;
  draw.noise = noise(0);
  ++draws_;
  if (reply_.rules().logits) {
    logits_.resize(tables.vocab_size);
    draw.values = logits_.data();
  }
  // A healed token is part of the prompt, so forced ones follow it.
  const std::optional<TokenId> forced = settings_.healed && generated().empty() ? std::nullopt : reply_.take_forced();
  forced_ = forced.has_value();
  if (forced) {
    force(draw, *forced, tables);
    return draw;
  }
  if (restriction.finished) {
    reply_.stop(StopCause::kConstraint);
    return std::nullopt;
  }
  biases_ = edits_for(restriction.biases, tables.vocab_size, "the constraint's biases");
  allowed_ = std::move(restriction.allowed);
  restrict_tokens(tables);
  draw.allowed = allowed_.empty() ? nullptr : allowed_.data();
  if (!biases_.empty()) {
    draw.steps[draw.step_count++] = {StepKind::kShift, 0, static_cast<int>(biases_.size()), biases_.data()};
  }
  sampler_.prepare(draw, tokens_, tables);
  return draw;
}

Draw Job::draft_draw(SamplerTables& tables) {
  Draw draw;
  sampler_.prepare(draw, tokens_, tables);
  return draw;
}

std::uint64_t Job::noise(int ahead) const { return mix_bits(mix_bits(settings_.seed) + draws_ + ahead); }

void Job::accept(const Sample& sample, const Vocabulary& vocabulary) {
  if (!settings_.logits && std::isnan(sample.logprob)) {
    return reply_.fail(std::make_exception_ptr(
        CheckpointError("The model's logits are not finite, so its weights are damaged. Download the model again.")));
  }
  if (draws_at(first_wanted_)) return accept_drawn(sample, vocabulary);
  if (!settings_.logits) reply_.score_prompt(sample);
  if (++first_wanted_ == limit() && reply_.rules().max_tokens == 0) reply_.finish(FinishReason::kLength);
}

void Job::accept_drawn(const Sample& sample, const Vocabulary& vocabulary) {
  if (sample.token == kNoToken) {
    return reply_.fail(std::make_exception_ptr(
        ArgumentError("No token is left to draw: between them, the grammar or constraint, banned_tokens, "
                      "banned_strings and logit_bias rule out every one. Loosen one of them.")));
  }
  std::string_view text = vocabulary.piece(sample.token);
  if (text.empty() && reply_.rules().special_text) text = spelling(sample.token, vocabulary);
  bool stops = std::ranges::binary_search(reply_.rules().stop_tokens, sample.token);
  if (settings_.healed && generated().empty()) {
    text.remove_prefix(vocabulary.piece(*settings_.healed).size());
    stops = stops && sample.token != *settings_.healed;
  }
  tokens_.push_back(sample.token);
  reply_.hold(sample, text, stops, std::exchange(logits_, {}));
  std::optional<int> kept;
  if (forced_) {
    sampler_.record({.token = sample.token, .probability = 1, .top = {}});
    banned_.add_settled();
  } else {
    sampler_.record(sample);
    kept = banned_.add(sample.token, stops ? "" : text);
  }

  if (kept) {
    tokens_.resize(prompt_tokens_ + *kept);
    reply_.rewind(*kept);
    sampler_.rewind(*kept);
  } else if (stops || std::ssize(generated()) == reply_.rules().max_tokens) {
    reply_.finish(FinishReason::kLength);  // A stop among the held tokens comes first.
  } else {
    reply_.release(banned_.settled());
  }
  first_wanted_ = length() - 1;
}

}  // namespace trelliq
