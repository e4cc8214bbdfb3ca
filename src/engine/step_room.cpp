#include "engine/step_room.hpp"

#include <algorithm>
#include <climits>

namespace trelliq {

int StepRoom::end_for(const Sequence& sequence, int limit) const {
  const MediaLayout& media = sequence.job.media();
  const int first = sequence.computed;
  int end = std::min({limit, first + rows_, sequence.first_output() + outputs_});
  if (limits_.exact_outputs > 0) end = std::min(end, media.next_span(first));
  // A mark in the span that comes first moves to its end.
  const int span_end = media.span_at(first).end;
  end = media.boundary(std::min(end, std::max(sequence.snapshots.next_mark(), span_end)));
  const bool alone = rows_ == limits_.rows;
  return end <= first && alone && span_end <= limit ? span_end : end;
}

bool StepRoom::take(Step& step, const std::shared_ptr<Sequence>& sequence, int limit) {
  const int first = sequence->computed;
  const int end = end_for(*sequence, limit);
  const MediaLayout& media = sequence->job.media();
  const bool stops_at_span = rows_ > 0 && end < limit && media.span_at(end).rows() > 0;
  if (end > first) {
    const bool exact = limits_.exact_outputs > 0 && media.span_at(first).rows() > 0;
    const int first_output = sequence->first_output();
    const int outputs = std::clamp(end - first_output, 0, exact ? limits_.exact_outputs : outputs_);
    const bool again = first_output + outputs < end;
    step.parts.push_back({sequence, first, end, first_output, again ? first_output + outputs : INT_MAX});
    if (again) {
      sequence->scored = first_output + outputs;
    } else {
      sequence->computed = end;
    }
    rows_ = exact || again ? 0 : std::max(rows_ - (end - first), 0);
    outputs_ -= outputs;
  }
  // Later prompts wait behind it, as they would behind any that fills a step.
  if (stops_at_span) rows_ = 0;
  return stops_at_span && end <= first;
}

}  // namespace trelliq
