#include "engine/scheduler.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/math.hpp"

namespace trelliq {
namespace {

using Sequence = Scheduler::Sequence;

/// The tokens that a sequence needs in its cache to go on. The last token of a reply is never among them.
int target(const Sequence& sequence) {
  const JobSettings& settings = sequence.job.settings();
  if (settings.logits) return sequence.length();
  return std::min(sequence.length(), sequence.job.prompt_tokens() + settings.max_tokens - 1);
}

}  // namespace

Scheduler::Scheduler(Limits limits) : limits_(limits), free_pages_(limits.pages), free_slots_(kMaxOutputs) {
  // Low pages go first and come back first, so a cache that is committed as it is touched stays small.
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Job job) {
  if (job.cancelled()) return job.finish(FinishReason::kCancelled);
  if (job.settings().max_tokens == 0 && !job.settings().logits) return job.finish(FinishReason::kLength);
  waiting_.push_back(std::make_shared<Sequence>(Sequence{std::move(job)}));
}

// A step that is still running may use these pages and this slot, but any step that reuses them runs after it.
void Scheduler::release(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  sequence.pages.clear();
  free_slots_.push_back(sequence.slot);
  sequence.computed = 0;
}

bool Scheduler::grow(Sequence& sequence) {
  const std::size_t needed = ceil_div(target(sequence), kPageTokens);
  if (needed > sequence.pages.size() + free_pages_.size()) return false;
  while (sequence.pages.size() < needed) {
    sequence.pages.push_back(free_pages_.back());
    free_pages_.pop_back();
  }
  return true;
}

void Scheduler::retire() {
  for (const auto& sequence : running_) {
    if (sequence->job.ended()) release(*sequence);
  }
  std::erase_if(running_, [](const auto& sequence) { return sequence->job.ended(); });
}

void Scheduler::make_room() {
  for (std::size_t index = 0; index < running_.size();) {
    if (grow(*running_[index])) {
      ++index;
      continue;
    }
    release(*running_.back());
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
}

void Scheduler::admit() {
  for (; !waiting_.empty() && !free_slots_.empty(); waiting_.pop_front()) {
    Sequence& sequence = *waiting_.front();
    if (sequence.job.ended()) continue;
    // One that just gave up its pages starts again only when its last token is known.
    if (sequence.awaited > 0 || !grow(sequence)) break;
    sequence.slot = free_slots_.back();
    free_slots_.pop_back();
    running_.push_back(waiting_.front());
  }
}

void Scheduler::add_rows(Step& step, const std::shared_ptr<Sequence>& sequence) const {
  Batch& batch = step.batch;
  const JobSettings& settings = sequence->job.settings();
  const std::vector<TokenId>& tokens = sequence->job.tokens();
  const int prompt_tokens = sequence->job.prompt_tokens();
  const int free_outputs = kMaxOutputs - static_cast<int>(batch.outputs.size());
  int room = limits_.max_rows - static_cast<int>(batch.rows.size());
  if (settings.logits || free_outputs == 0) room = std::min(room, free_outputs);
  const int end = std::min(target(*sequence), sequence->computed + room);
  if (end <= sequence->computed) return;

  const int pages = static_cast<int>(batch.pages.size());
  batch.pages.insert(batch.pages.end(), sequence->pages.begin(), sequence->pages.begin() + ceil_div(end, kPageTokens));
  for (int index = std::exchange(sequence->computed, end); index < end; ++index) {
    Output output{.row = static_cast<int>(batch.rows.size())};
    batch.rows.push_back({.token = index < std::ssize(tokens) ? tokens[index] : kLastDrawn,
                          .slot = sequence->slot,
                          .index = index,
                          .position = index,
                          .length = std::max(prompt_tokens, index + 1),
                          .pages = pages});
    if (settings.logits) {
      output.values = settings.logits->data() + std::int64_t{index} * limits_.vocab_size;
    } else if (index + 1 == sequence->length()) {
      output.draws = true;
      output.sampling = settings.sampling;
      output.noise = mix_bits(mix_bits(settings.seed) + (index + 1 - prompt_tokens));
      ++sequence->awaited;
    } else {
      continue;
    }
    batch.outputs.push_back(output);
    step.owners.push_back(sequence);
  }
}

bool Scheduler::plan(Step& step) {
  step.batch.rows.clear();
  step.batch.pages.clear();
  step.batch.outputs.clear();
  step.owners.clear();
  retire();
  make_room();
  admit();
  // Prompts are computed oldest first, so the sequences that are decoding come before them and never wait for room.
  for (const auto& sequence : running_) add_rows(step, sequence);
  return !step.batch.rows.empty();
}

void Scheduler::complete(Step& step, std::span<const Sample> samples, const Vocabulary& vocabulary) {
  for (std::size_t index = 0; index < samples.size(); ++index) {
    Sequence& sequence = *step.owners[index];
    const Output& output = step.batch.outputs[index];
    if (output.draws) {
      --sequence.awaited;
      if (!sequence.job.ended()) sequence.job.accept(samples[index], vocabulary);
    } else if (step.batch.rows[output.row].index + 1 == sequence.length()) {
      sequence.job.finish(FinishReason::kLength);
    }
  }
  step.owners.clear();
}

void Scheduler::cancel(bool all) {
  const auto end_if_cancelled = [all](const auto& sequence) {
    if (all || sequence->job.cancelled()) sequence->job.finish(FinishReason::kCancelled);
  };
  std::ranges::for_each(running_, end_if_cancelled);
  std::ranges::for_each(waiting_, end_if_cancelled);
  std::erase_if(waiting_, [](const auto& sequence) { return sequence->job.ended(); });
}

void Scheduler::fail_started(const std::exception_ptr& failure) {
  for (const auto& sequence : running_) sequence->job.fail(failure);
  for (const auto& sequence : waiting_) {
    if (sequence->awaited > 0) sequence->job.fail(failure);
  }
}

}  // namespace trelliq
