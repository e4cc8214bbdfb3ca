#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/banned_strings.hpp"
#include "engine/media_layout.hpp"
#include "engine/reply.hpp"
#include "engine/sampler.hpp"

namespace trelliq {

/// A reply that is known beforehand and stands in for the drafter, so that a benchmark can time verifying alone.
struct GivenDrafts {
  std::vector<TokenId> reply = {};
  int depth = 0;
};

/// A request after validation, with its defaults filled in.
struct JobSettings {
  std::vector<TokenId> prompt = {};
  MediaLayout media = {};
  ReplyRules reply = {};
  SamplerSettings sampling = {};
  std::uint64_t seed = 0;
  int min_tokens = 0;
  std::vector<std::string> banned_strings = {};
  /// If set, the prompt's last token, which was taken off it. The first token must begin with its text.
  std::optional<TokenId> healed = {};
  Constraint constraint = {};
  /// The first token whose logits are needed. Each one before the last scores the token that follows it...
  int first_wanted = 0;
  /// ...unless this is set: then it gets them all, and nothing is drawn.
  std::shared_ptr<std::vector<float>> logits = {};
  std::optional<GivenDrafts> given_drafts = {};
};

/// One request's tokens, and what to do with the logits after each. Only the engine's thread uses it.
class Job {
 public:
  Job(JobSettings settings, std::shared_ptr<Mailbox> mailbox);

  /// Replaces the prompt's placeholders, before anything else is done with the job.
  void name_media(MediaKeys& keys) { settings_.media.write_keys(tokens_, keys); }
  [[nodiscard]] const MediaLayout& media() const { return settings_.media; }

  /// The prompt, with keys for its media, then the reply.
  [[nodiscard]] std::span<const TokenId> tokens() const { return tokens_; }
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] int prompt_tokens() const { return prompt_tokens_; }
  /// The prompt's length as RoPE counts it.
  [[nodiscard]] int prompt_positions() const { return media().position_of(prompt_tokens_); }
  [[nodiscard]] std::span<const TokenId> generated() const { return tokens().subspan(prompt_tokens_); }
  /// The most tokens that it will ever compute. The last of a reply is never among them.
  [[nodiscard]] int limit() const;
  /// The first token whose logits are still needed.
  [[nodiscard]] int first_wanted() const { return first_wanted_; }
  /// The tokens that will never be computed again, whatever is rewound.
  [[nodiscard]] int final_tokens() const;
  [[nodiscard]] bool returns_logits() const { return settings_.logits != nullptr; }
  /// Whether the logits after this token are drawn from.
  [[nodiscard]] bool draws_at(int index) const { return !settings_.logits && index + 1 >= prompt_tokens_; }

  Reply& reply() { return reply_; }
  [[nodiscard]] const Reply& reply() const { return reply_; }
  Constraint take_constraint();
  [[nodiscard]] const std::optional<GivenDrafts>& given_drafts() const { return settings_.given_drafts; }

  /// What to do with the logits after a token that isn't drawn from.
  [[nodiscard]] Draw report_on(int index, const SamplerTables& tables) const;
  /// The next token's draw, which points into the job until the next; or none, if the restriction has ended the reply.
  /// Throws ArgumentError for a bad restriction or forced token.
  std::optional<Draw> next_draw(Restriction restriction, SamplerTables& tables);
  /// How a drafter should draw, but for the noise: like the next token, as far as that is known without a constraint.
  Draw draft_draw(SamplerTables& tables);
  /// For the draw this many after the next. A draft that is drawn with the same noise is likelier to be right.
  [[nodiscard]] std::uint64_t noise(int ahead) const;
  /// Takes the sample for first_wanted(). The job may then be shorter than it was, or have ended.
  void accept(const Sample& sample, const Vocabulary& vocabulary);

 private:
  void restrict_tokens(const SamplerTables& tables);
  void force(Draw& draw, TokenId token, const SamplerTables& tables);
  void accept_drawn(const Sample& sample, const Vocabulary& vocabulary);

  JobSettings settings_;
  std::vector<TokenId> tokens_;
  int prompt_tokens_;
  int first_wanted_;
  Reply reply_;
  Sampler sampler_;
  BannedStrings banned_;
  std::vector<std::uint32_t> allowed_;
  std::vector<Edit> biases_;
  std::vector<float> logits_;  // Of the token being drawn, if the reply reports them.
  bool forced_ = false;        // Whether that token is forced.
  std::uint64_t draws_ = 0;    // Rewound ones too, so that a second try has noise of its own.
};

}  // namespace trelliq
