#include "backends/cuda/plan.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>

#include "backends/arena.hpp"
#include "backends/cuda/cache_memory.hpp"
#include "backends/cuda/launch.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::cuda {
namespace {

constexpr int kMaxSplits = 32;
constexpr int kMaxTiledParts = 8;

/// The blocks of inputs in each part of a streamed product. More parts cost the next stage more loads, and a part
/// that doesn't divide 16 leaves warps idle.
int streamed_part_blocks(int blocks) {
  const int fewest = ceil_div(blocks, kStepWarps);
  for (int parts = fewest; parts <= 2 * fewest; ++parts) {
    const int width = ceil_div(blocks, parts);
    if (kStepWarps / width * width >= kStepWarps * 7 / 8) return width;
  }
  return ceil_div(blocks, fewest);
}

/// Fuses operations by leaving their results as Feeds until something needs them stored.
class Planner {
 public:
  Planner(const PlanTarget& target, int rows)
      : target_(target), program_(target.weights.program), last_reads_(program_.last_reads()) {
    plan_.rows = rows;
    plan_.streamed = rows <= kStepRows;
    std::int64_t offset = 0;
    for (const CacheLayer& layer : program_.cache_layers) {
      cache_layers_.push_back(address_in<std::byte>(target.cache, offset));
      offset += target.pages.pages * layer_page_bytes(layer, target.pages.format);
    }
  }

  Plan run() && {
    for (; next_ < std::ssize(program_.ops); ++next_) {
      std::visit([this](const auto& operation) { add(operation); }, program_.ops[next_]);
      std::erase_if(values_, [this](const auto& entry) { return last_reads_[entry.first] <= next_; });
    }
    Holds holds;
    plan_.sampling.logits = stored(program_.result, holds);
    plan_.sampling.candidates = take<float>(rows_of(true) * plan_.sampling.logits.stride, holds);
    plan_.sampling.summaries = take<BlockSummary>(rows_of(true) * plan_.sampling.logits.stride / kBlock, holds);
    plan_.working_bytes = arena_.size();
    return std::move(plan_);
  }

 private:
  /// Room in the working memory, which is free again once nothing holds it.
  using Holds = std::vector<std::shared_ptr<void>>;

  struct Value {
    Feed feed = {};
    Holds holds = {};
    /// The buffer that the feed computes on its way to a norm.
    std::optional<BufferId> unnormed = {};
    float eps = 0;

    [[nodiscard]] bool normed() const { return feed.norm_weight != nullptr; }
    [[nodiscard]] bool is_stored() const { return feed.kind == FeedKind::kCopy && !feed.selects && !normed(); }
  };

  template <class T>
  T* take(std::int64_t count, Holds& holds) {
    const std::int64_t offset = arena_.take(count * std::int64_t{sizeof(T)});
    holds.emplace_back(nullptr, [this, offset](void*) { arena_.release(offset); });
    return address_in<T>(target_.working, offset);
  }

  [[nodiscard]] std::int64_t rows_of(bool selected) const {
    return selected ? std::min(plan_.rows, kMaxOutputs) : plan_.rows;
  }

  [[nodiscard]] Value make_value(BufferId id, FeedKind kind) const {
    Value value;
    value.feed.kind = kind;
    value.feed.selected = program_.buffers[id].selected;
    value.feed.blocks = ceil_div(program_.buffers[id].width, kBlock);
    return value;
  }

  /// Room for a buffer in `parts` parts.
  Value make_stored(BufferId id, int parts = 1) {
    Value value = make_value(id, FeedKind::kCopy);
    Source& source = value.feed.a;
    source.parts = parts;
    source.stride = value.feed.blocks * kBlock;
    source.part_stride = static_cast<int>(rows_of(value.feed.selected) * source.stride);
    source.values = take<float>(std::int64_t{parts} * source.part_stride, value.holds);
    return value;
  }

  /// A Feed that a stage is about to compute, with the norm's factor that the stage leaves to its readers.
  struct Started {
    Value value;
    Holds squares;
    int width;

    void defer_norm(Value& result) const {
      if (!value.normed()) return;
      Source& source = result.feed.a;
      source.squares = value.feed.squares;
      source.square_blocks = value.feed.blocks;
      source.inverse_width = 1 / static_cast<float>(width);
      source.eps = value.eps;
      result.holds.insert(result.holds.end(), squares.begin(), squares.end());
    }
  };

  Started start(BufferId id) {
    Started started = {values_.at(id), {}, program_.buffers[id].width};
    Feed& feed = started.value.feed;
    if (started.value.normed()) feed.squares = take<float>(rows_of(feed.selected) * feed.blocks, started.squares);
    // The residual is stored on the way, if it is still wanted.
    const auto unnormed = values_.find(started.value.unnormed.value_or(-1));
    if (unnormed != values_.end() && !unnormed->second.is_stored()) {
      unnormed->second = make_stored(unnormed->first);
      feed.kept = unnormed->second.feed.a.values;
    }
    return started;
  }

  /// A buffer as a Source, storing it first if need be. `holds` keeps it there.
  Source stored(BufferId id, Holds& holds) {
    if (!values_.at(id).is_stored()) {
      const Started started = start(id);
      Value result = make_stored(id);
      plan_.stages.emplace_back(StoreStage{started.value.feed, result.feed.a.values});
      started.defer_norm(result);
      values_[id] = std::move(result);
    }
    const Value& value = values_.at(id);
    holds.insert(holds.end(), value.holds.begin(), value.holds.end());
    return value.feed.a;
  }

  Value& add_pair(FeedKind kind, BufferId a, BufferId b, BufferId out) {
    Value value = make_value(out, kind);
    value.feed.a = stored(a, value.holds);
    value.feed.b = stored(b, value.holds);
    return values_[out] = std::move(value);
  }

  void add(const op::Add& add) { add_pair(FeedKind::kAdd, add.a, add.b, add.out); }

  void add(const op::Gate& gate) {
    add_pair(FeedKind::kGate, gate.gate, gate.up, gate.out).feed.activation = gate.activation;
  }

  void add(const op::Embed& embed) {
    Value& value = values_[embed.out] = make_value(embed.out, FeedKind::kEmbed);
    value.feed.table = target_.weights.matrices[embed.table].units;
    value.feed.table_tiles = target_.weights.matrices[embed.table].tiles;
  }

  void add(const op::SelectRows& select) {
    Value& value = values_[select.out] = values_.at(select.in);
    value.feed.selected = true;
    value.feed.selects = true;
    value.unnormed.reset();
  }

  void add(const op::RmsNorm& norm) {
    if (Holds unused; values_.at(norm.in).normed()) stored(norm.in, unused);
    Value& value = values_[norm.out] = values_.at(norm.in);
    value.feed.norm_weight = target_.weights.vectors[norm.norm.weight];
    value.eps = norm.norm.eps;
    value.unnormed = norm.in;
  }

  void add(const op::Rotations& rotations) {
    const RopeSpec& rope = program_.ropes[rotations.rope];
    const Source& out = (values_[rotations.out] = make_stored(rotations.out)).feed.a;
    plan_.stages.emplace_back(RotationStage{target_.weights.ropes[rotations.rope], out.values, rope.stretch,
                                            rope.amplitude, rope.pairs(), out.stride});
  }

  [[nodiscard]] bool is_wide(std::int64_t rows) const { return target_.gpu.wide_products && rows > kWideRows / 2; }

  /// The blocks of inputs in each part of a stage's products, which together have `tiles` tiles of outputs.
  [[nodiscard]] int part_blocks(const DeviceMatrix& matrix, int tiles, std::int64_t rows) const {
    if (plan_.streamed) return streamed_part_blocks(matrix.blocks);
    // Enough thread blocks for a few on each multiprocessor, or for the one that the wide kernel has there.
    const int tile_rows = is_wide(rows) ? kWideRows : product_tile_rows(matrix.encoding, static_cast<int>(rows));
    const int wanted = target_.gpu.multiprocessors * (is_wide(rows) ? 1 : rows <= 32 ? 4 : 2);
    const auto parts = static_cast<int>(wanted / (ceil_div(rows, tile_rows) * tiles / (kBlock / kTile)));
    return ceil_div(matrix.blocks, std::clamp(parts, 1, kMaxTiledParts));
  }

  /// The next operation, and those after it that can join it in a stage.
  std::vector<op::Linear> take_linears(const op::Linear& first) {
    const int blocks = target_.weights.matrices[first.matrix].blocks;
    // Each part of each product needs a thread block of its own.
    const int most =
        plan_.streamed ? target_.gpu.multiprocessors / ceil_div(blocks, streamed_part_blocks(blocks)) : kMaxProducts;
    if (most == 0) {
      throw DeviceError(concat(program_.matrices[first.matrix].weights.label(), " has too many inputs for a GPU with ",
                               target_.gpu.multiprocessors, " multiprocessors. Use the device cpu."));
    }
    std::vector<op::Linear> linears = {first};
    for (; std::ssize(linears) < std::min(most, kMaxProducts) && next_ + 1 < std::ssize(program_.ops); ++next_) {
      const auto* following = std::get_if<op::Linear>(&program_.ops[next_ + 1]);
      if (following == nullptr || following->in != first.in) break;
      linears.push_back(*following);
    }
    return linears;
  }

  void add(const op::Linear& first) {
    const std::vector<op::Linear> linears = take_linears(first);
    const Started started = start(first.in);
    const std::int64_t rows = rows_of(started.value.feed.selected);
    int tiles = 0;
    for (const op::Linear& linear : linears) tiles += target_.weights.matrices[linear.matrix].tiles;
    ProductStage stage = {};
    stage.feed = started.value.feed;
    Holds inputs;
    for (const op::Linear& linear : linears) {
      Product& product = stage.products[stage.count++];
      product.matrix = target_.weights.matrices[linear.matrix];
      product.part_blocks = part_blocks(product.matrix, tiles, rows);
      Value& result = values_[linear.out] = make_stored(linear.out, product.parts());
      result.feed.a.scales = product.matrix.output_scales;
      result.feed.a.bias = product.matrix.bias;
      started.defer_norm(result);
      product.out = result.feed.a.values;
      product.part_stride = result.feed.a.part_stride;
      if (plan_.streamed) continue;
      product.wide = is_wide(rows);
      product.input =
          take<std::uint16_t>(round_up(rows, product.wide ? kWideRows : 1) * product.matrix.blocks * kBlock, inputs);
      product.row_scales = take<float>(rows, inputs);
    }
    plan_.stages.emplace_back(stage);
  }

  [[nodiscard]] HeadNorm head_norm(const std::optional<NormWeights>& norm) const {
    return norm ? HeadNorm{target_.weights.vectors[norm->weight], norm->eps} : HeadNorm{};
  }

  void add(const op::Attention& attention) {
    const AttentionShape& shape = attention.shape;
    Holds operands;
    AttentionStage stage = {};
    stage.q = stored(attention.q, operands);
    stage.k = stored(attention.k, operands);
    stage.v = stored(attention.v, operands);
    stage.q_norm = head_norm(attention.q_norm);
    stage.k_norm = head_norm(attention.k_norm);
    if (attention.rotations) {
      const Source rotations = stored(*attention.rotations, operands);
      stage.rotations = rotations.values;
      stage.rotation_stride = rotations.stride;
      stage.pairs = program_.buffers[*attention.rotations].width / 2;
    }
    stage.cache = cache_layers_[attention.cache];
    stage.format = target_.pages.format;

    // One long sequence should fill the GPU.
    const int tasks = shape.kv_heads * ceil_div(shape.group(), kHeadsPerTask);
    Value merged = make_value(attention.out, FeedKind::kMerge);
    Partials& partials = merged.feed.partials;
    partials.shape = shape;
    partials.max_splits = std::clamp(target_.gpu.multiprocessors / tasks, 1, kMaxSplits);
    const std::int64_t split_heads = rows_of(true) * partials.max_splits * shape.heads;
    partials.values = take<float>(split_heads * shape.head_dim, merged.holds);
    partials.log_sums = take<float>(split_heads, merged.holds);
    stage.partials = partials;
    if (plan_.streamed) {
      values_[attention.out] = merged;
    } else {
      stage.queries = take<std::uint16_t>(rows_of(false) * shape.heads * padded_head_dim(shape.head_dim), operands);
      const Source& out = (values_[attention.out] = make_stored(attention.out)).feed.a;
      stage.out = out.values;
      stage.out_stride = out.stride;
    }
    plan_.stages.emplace_back(stage);
  }

  const PlanTarget& target_;
  const Program& program_;
  std::vector<int> last_reads_;
  std::vector<std::byte*> cache_layers_;
  Arena arena_;
  std::map<BufferId, Value> values_;  // Those that are still to be read.
  int next_ = 0;
  Plan plan_;
};

}  // namespace

std::vector<Plan> make_plans(const PlanTarget& target, int max_rows) {
  // Plans for fewer rows cut their products into more parts, to keep the GPU full.
  std::vector<Plan> plans;
  for (const int rows : {kStepRows, 32, kMaxOutputs, 256, 512, max_rows}) {
    plans.push_back(Planner(target, rows).run());
    if (rows >= max_rows) break;
  }
  return plans;
}

}  // namespace trelliq::cuda
