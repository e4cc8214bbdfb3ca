#include "engine/draft_planner.hpp"

#include <algorithm>
#include <utility>

#include "engine/ngram.hpp"

namespace trelliq {
namespace {

bool has_one_row(const Step::Part& part) { return part.end - part.first == 1; }

}  // namespace

DraftPlanner::DraftPlanner(DraftSettings settings, int max_rows, bool keeps_state)
    : settings_(std::move(settings)),
      max_rows_(std::min(max_rows, kMaxOutputs)),
      keeps_state_(keeps_state),
      policy_(settings_.max_depth, settings_.insists) {}

int DraftPlanner::log_room() const {
  return settings_.source == DraftSettings::Source::kModel ? settings_.max_depth : 0;
}

/// How many drafts could follow the job's last token. Those that are known already go into `part`.
int DraftPlanner::most_drafts(const Sequence& sequence, Step::Part& part) const {
  const Job& job = sequence.job;
  if (job.generated().empty() || settings_.bands.empty()) return 0;
  int most =
      std::min({std::min(job.limit(), sequence.restart.index) - job.length(), settings_.bands.front() - 1, kMaxDrafts});
  // Nothing that may yet be rewound is folded for the sake of a draft.
  if (keeps_state_) most = std::min(most, job.final_tokens() + kRewindTokens - job.length());

  if (const auto& given = job.given_drafts()) {
    const auto next = std::span(given->reply).subspan(std::min(job.generated().size(), given->reply.size()));
    most = std::max(std::min({most, given->depth, static_cast<int>(next.size())}), 0);
    std::copy_n(next.begin(), most, part.guesses.begin());
    part.has_guesses = true;
    return most;
  }
  most = std::min({most, settings_.max_depth, settings_.context - job.length()});
  if (most <= 0) return 0;
  if (settings_.source == DraftSettings::Source::kNgram) {
    part.has_guesses = true;
    return guess_from_history(job.tokens(), std::span(part.guesses).first(most));
  }
  // The drafter writes from the last token on, and folds nothing.
  return keeps_state_ ? std::min(most, sequence.folded + kRewindTokens - (job.length() - 1)) : most;
}

int DraftPlanner::choose(bool fixed) {
  const int rows = static_cast<int>(offers_.size());
  const auto band = std::ranges::lower_bound(settings_.bands, rows);
  if (rows == 0 || band == settings_.bands.end()) return 0;
  const int spare_rows = std::min(*band, max_rows_) - rows;
  return fixed || !settings_.adaptive ? policy_.fill(offers_, spare_rows) : policy_.choose(offers_, spare_rows);
}

bool DraftPlanner::expects_drafts(std::span<const std::shared_ptr<Sequence>> running) {
  const bool given = running.size() == 1 && running.front()->job.given_drafts();
  if (settings_.max_depth == 0 && !given) return false;
  offers_.clear();
  for (const auto& sequence : running) {
    if (sequence->target() - sequence->computed > 1) return false;
    Step::Part unused;
    offers_.push_back({most_drafts(*sequence, unused), sequence->acceptance.estimate()});
  }
  return choose(given) > 0;
}

void DraftPlanner::plan(Step& step, PagePool& pages) {
  const bool given = step.parts.size() == 1 && step.parts.front().sequence->job.given_drafts();
  if ((settings_.max_depth == 0 && !given) || !std::ranges::all_of(step.parts, has_one_row)) return;
  offers_.clear();
  for (Step::Part& part : step.parts) {
    const Sequence& sequence = *part.sequence;
    const int most = part.end == sequence.job.length() ? most_drafts(sequence, part) : 0;
    offers_.push_back({most, sequence.acceptance.estimate()});
  }
  if (choose(given) == 0) return;
  for (std::size_t place = 0; place < offers_.size(); ++place) {
    Step::Part& part = step.parts[place];
    part.drafts = offers_[place].depth;
    while (!pages.grow(part.sequence->lease, part.end + part.drafts)) --part.drafts;
    part.sequence->job.reply().count_proposed(part.drafts);
    step.depth = std::max(step.depth, part.drafts);
  }
}

void DraftPlanner::record(const Step& step) {
  if (settings_.max_depth == 0) return;
  const auto now = std::chrono::steady_clock::now();
  // A step that was queued began when the one before it ended.
  const std::chrono::duration<double> taken = now - std::max(std::exchange(completed_at_, now), step.planned_at);
  const auto decodes = [](const Step::Part& part) {
    const Job& job = part.sequence->job;
    return has_one_row(part) && part.first >= job.prompt_tokens() && !job.given_drafts();
  };
  if (std::ranges::all_of(step.parts, decodes)) {
    policy_.record(static_cast<int>(step.parts.size()), step.depth, taken.count());
  }
}

}  // namespace trelliq
