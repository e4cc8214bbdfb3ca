#include "backends/cuda/plan_values.hpp"

#include <algorithm>
#include <utility>

namespace trelliq::cuda {

void Started::defer_norm(Value& result) const {
  if (!value.normed()) return;
  Source& source = result.feed.a;
  source.squares = value.feed.squares;
  source.square_blocks = value.feed.blocks;
  source.inverse_width = 1 / static_cast<float>(width);
  source.eps = value.eps;
  result.holds.insert(result.holds.end(), squares.begin(), squares.end());
}

void PlanValues::forget(const std::vector<int>& last_reads, int operation) {
  std::erase_if(values_, [&](const auto& entry) { return last_reads[entry.first] <= operation; });
}

std::int64_t PlanValues::rows_of(bool selected) const {
  return selected ? std::min(plan_.rows, kMaxOutputs) : plan_.rows;
}

Value PlanValues::make(const Buffer& buffer, FeedKind kind) {
  Value value;
  value.feed.kind = kind;
  value.feed.selected = buffer.selected;
  value.feed.blocks = ceil_div(buffer.width, kBlock);
  return value;
}

Value PlanValues::make_stored(const Buffer& buffer, int parts) {
  Value value = make(buffer, FeedKind::kCopy);
  Source& source = value.feed.a;
  source.parts = parts;
  source.stride = value.feed.blocks * kBlock;
  source.part_stride = static_cast<int>(rows_of(buffer.selected) * source.stride);
  source.values = take<float>(std::int64_t{parts} * source.part_stride, value.holds);
  return value;
}

Source PlanValues::define_stored(BufferId id, int parts) {
  return (values_[id] = make_stored(program_.buffers[id], parts)).feed.a;
}

Started PlanValues::start(BufferId id) {
  Value& value = values_.at(id);
  Started started = {value, {}, program_.buffers[id].width};
  Feed& feed = started.value.feed;
  if (value.normed()) feed.squares = take<float>(rows_of(feed.selected) * feed.blocks, started.squares);
  // The residual is stored on the way, if it is still wanted, and later stages norm it from there.
  const auto unnormed = values_.find(value.unnormed.value_or(-1));
  if (unnormed != values_.end() && !unnormed->second.is_stored()) {
    feed.kept = define_stored(unnormed->first).values;
    value.feed = unnormed->second.feed;
    value.feed.norm_weight = feed.norm_weight;
    value.holds = unnormed->second.holds;
  }
  return started;
}

Source PlanValues::stored(BufferId id, Holds& holds) {
  if (!values_.at(id).is_stored()) {
    const Started started = start(id);
    plan_.stages.emplace_back(StoreStage{started.value.feed, define_stored(id).values, {}});
    started.defer_norm(values_.at(id));
  }
  const Value& value = values_.at(id);
  holds.insert(holds.end(), value.holds.begin(), value.holds.end());
  return value.feed.a;
}

}  // namespace trelliq::cuda
