#include "engine/draft_pass.hpp"

#include <algorithm>
#include <functional>

namespace trelliq {

bool DraftPass::prepare(const Step& step, SamplerTables& tables) {
  drawable_ = tables.drawable;
  requests_.clear();
  for (const Step::Part& part : step.parts) {
    if (part.drafts > 0 && !part.has_guesses) requests_.push_back({&part, part.sequence->job.draft_draw(tables)});
  }
  // The deepest go first, so that a request has the same output at every depth.
  std::ranges::sort(requests_, std::greater(), [](const Request& request) { return request.part->drafts; });
  return !requests_.empty();
}

void DraftPass::write_batch(const Batch& verifying, int depth, Batch& batch) const {
  batch.pass = kDraftPass;
  batch.pages = verifying.pages;
  batch.rows.clear();
  batch.outputs.clear();
  batch.copies.clear();
  batch.state_copies.clear();
  for (const Request& request : requests_) {
    if (request.part->drafts <= depth) break;
    batch.outputs.push_back(static_cast<int>(batch.rows.size()));
    Row& row = batch.rows.emplace_back(verifying.rows[request.part->row + depth]);
    if (depth > 0) row.token = kLastDrawn;
    row.fold_to = row.folded;
  }
}

void DraftPass::collect(Runner& runner, int depth, Batch& verifying) const {
  for (auto request = requests_.begin(); const Sample& sample : runner.collect()) {
    // A drafter that fails only guesses wrong.
    const bool valid = sample.token >= 0 && sample.token < drawable_;
    verifying.rows[request++->part->row + depth + 1].token = valid ? sample.token : 0;
  }
}

void DraftPass::run(Runner& runner, Step& step) {
  const int depths = requests_.front().part->drafts;
  for (int depth = 0; depth < depths; ++depth) {
    Batch& batch = batches_.at(depth % 2);
    write_batch(step.batch, depth, batch);
    if (depth == 0) {
      batch.copies.swap(step.batch.copies);
      batch.state_copies.swap(step.batch.state_copies);
    }
    runner.submit(batch);
    if (depth > 0 && runner.queues()) collect(runner, depth - 1, step.batch);
    draws_.clear();
    for (const Request& request : std::span(requests_).first(batch.rows.size())) {
      const Sequence& sequence = *request.part->sequence;
      Draw& draw = draws_.emplace_back(request.draw);
      draw.slot = sequence.slot;
      draw.noise = sequence.job.noise(depth);
    }
    runner.draw(draws_);
    if (depth + 1 == depths || !runner.queues()) collect(runner, depth, step.batch);
  }
}

}  // namespace trelliq
