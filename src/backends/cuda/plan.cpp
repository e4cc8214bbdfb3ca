#include "backends/cuda/plan.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>

#include "backends/cuda/plan_attention.hpp"
#include "backends/cuda/plan_values.hpp"
#include "backends/cuda/state_memory.hpp"
#include "backends/cuda/work_split.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::cuda {
namespace {

/// Turns each operation of a pass into stages, or into a Feed for a later stage to compute.
class Planner {
 public:
  Planner(const PlanTarget& target, const Pass& pass, int rows)
      : target_(target),
        program_(target.weights.program),
        pass_(pass),
        slot_(program_),
        plan_{rows, rows <= kStepRows},
        values_(program_, target.working, plan_) {}

  Plan run() && {
    const std::vector<int> last_reads = program_.last_reads(pass_);
    for (; next_ < std::ssize(pass_.ops); ++next_) {
      std::visit([this](const auto& operation) { add(operation); }, pass_.ops[next_]);
      values_.forget(last_reads, next_);
    }
    if (pass_.result) add_sampling(*pass_.result);
    plan_.working_bytes = values_.working_bytes();
    return std::move(plan_);
  }

 private:
  void add_sampling(BufferId result) {
    Holds holds;
    SampleStage& sampling = plan_.sampling;
    sampling.logits = values_.stored(result, holds);
    sampling.candidates = values_.take<float>(values_.rows_of(true) * sampling.logits.stride, holds);
    sampling.summaries = values_.take<BlockSummary>(values_.rows_of(true) * sampling.logits.stride / kBlock, holds);
  }

  [[nodiscard]] Value make_value(BufferId id, FeedKind kind) const {
    return PlanValues::make(program_.buffers[id], kind);
  }

  [[nodiscard]] SlotPart slot_part(std::int64_t offset) const {
    return {address_in<std::byte>(target_.slots, offset), slot_.bytes};
  }

  Value& add_pair(FeedKind kind, BufferId a, BufferId b, BufferId out) {
    Value value = make_value(out, kind);
    value.feed.a = values_.stored(a, value.holds);
    value.feed.b = values_.stored(b, value.holds);
    return values_[out] = std::move(value);
  }

  /// Returns the new stage, for its constants.
  MapStage& add_map(MapKind kind, BufferId a, std::optional<BufferId> b, BufferId out) {
    Holds operands;
    MapStage stage = {};
    stage.kind = kind;
    stage.selected = program_.buffers[out].selected;
    stage.width = program_.buffers[out].width;
    stage.a = values_.stored(a, operands);
    if (b) stage.b = values_.stored(*b, operands);
    stage.out = values_.define_stored(out).values;
    return std::get<MapStage>(plan_.stages.emplace_back(stage));
  }

  void add(const op::Add& add) {
    if (add.plain()) {
      add_pair(FeedKind::kAdd, add.a, add.b, add.out);
      return;
    }
    MapStage& stage = add_map(MapKind::kAdd, add.a, add.b, add.out);
    stage.a_gain = add.a_gain;
    stage.b_gain = add.b_gain;
  }

  void add(const op::Gate& gate) {
    if (is_sigmoidal(gate.activation)) {
      add_pair(FeedKind::kGate, gate.gate, gate.up, gate.out).feed.activation = gate.activation;
    } else {
      add_map(MapKind::kGate, gate.gate, gate.up, gate.out).activation = gate.activation;
    }
  }

  void add(const op::Activate& activate) {
    add_map(MapKind::kActivate, activate.in, {}, activate.out).activation = activate.activation;
  }

  void add(const op::Xielu& xielu) { add_map(MapKind::kXielu, xielu.in, {}, xielu.out).xielu = xielu; }

  void add(const op::SoftCap& cap) { add_map(MapKind::kSoftCap, cap.in, {}, cap.out).cap = cap.cap; }

  void add(const op::Embed& embed) {
    Value& value = values_[embed.out] = make_value(embed.out, FeedKind::kEmbed);
    value.feed.table = target_.weights.matrices[embed.table].units;
    value.feed.table_tiles = target_.weights.matrices[embed.table].tiles;
    value.feed.scale = embed.scale;
  }

  /// For a stage that needs final values, and can't leave a norm's factor to its readers.
  Started start_whole(BufferId id) {
    if (Holds unused; values_[id].normed()) values_.stored(id, unused);
    return values_.start(id);
  }

  void add(const op::Receive& receive) {
    const Source out = values_.define_stored(receive.out);
    plan_.received.push_back({receive.place, out.values, out.stride});
  }

  void add(const op::Send& send) {
    const Started started = start_whole(send.in);
    const Source out = sent_.emplace_back(values_.make_stored(program_.buffers[send.in])).feed.a;
    plan_.stages.emplace_back(StoreStage{started.value.feed, out.values, {}});
    plan_.sent.push_back({send.place, out.values, out.stride});
  }

  void add(const op::Inject& inject) {
    const Started started = start_whole(inject.in);
    const EmbeddingShape& shape = program_.embedding;
    const float* part = address_in<float>(reinterpret_cast<const std::byte*>(target_.embeddings),
                                          std::int64_t{sizeof(float)} * inject.part * shape.width);
    plan_.stages.emplace_back(StoreStage{started.value.feed,
                                         values_.define_stored(inject.out).values,
                                         {part, shape.floats(), shape.width, inject.part == 0}});
  }

  void add(const TowerOnly auto& /*operation*/) { throw Error(concat("Operation ", next_, " belongs in a tower.")); }

  void add(const op::SelectRows& select) {
    Value& value = values_[select.out] = values_[select.in];
    value.feed.selected = true;
    value.feed.selects = true;
    value.unnormed.reset();
  }

  template <OneOf<op::RmsNorm, op::LayerNorm> Norm>
  void add_whole_norm(const Norm& norm, const float* bias) {
    Started started = start_whole(norm.in);
    Feed& feed = started.value.feed;
    // The residual is stored on the way.
    if (!started.value.is_stored()) feed.kept = values_.define_stored(norm.in).values;
    const RowNorm weights = {target_.weights.vectors[norm.norm.weight], bias, norm.norm.eps, norm.heads};
    plan_.stages.emplace_back(NormStage{feed, weights, started.width, values_.define_stored(norm.out).values});
  }

  void add(const op::LayerNorm& norm) { add_whole_norm(norm, target_.weights.vectors[norm.bias]); }

  void add(const op::RmsNorm& norm) {
    if (norm.heads > 1) return add_whole_norm(norm, nullptr);
    if (Holds unused; values_[norm.in].normed()) values_.stored(norm.in, unused);
    Value& value = values_[norm.out] = values_[norm.in];
    value.feed.norm_weight = target_.weights.vectors[norm.norm.weight];
    value.eps = norm.norm.eps;
    value.unnormed = norm.in;
  }

  void add(const op::Rotations& rotations) {
    plan_.stages.emplace_back(rotation_stage(target_.weights, rotations.rope, values_.define_stored(rotations.out)));
  }

  void add(const op::Concat& concat) {
    Holds operands;
    const Source a = values_.stored(concat.a, operands);
    const Source b = values_.stored(concat.b, operands);
    const Source out = values_.define_stored(concat.out);
    const Buffer& first = program_.buffers[concat.a];
    plan_.stages.emplace_back(ConcatStage{a, b, out.values, first.width, out.stride / kBlock, first.selected});
  }

  void add(const op::Recall& recall) {
    Holds operands;
    const Source in = recall.in ? values_.stored(*recall.in, operands) : Source{};
    const Source out = values_.define_stored(recall.out);
    plan_.stages.emplace_back(
        HistoryStage{in, slot_part(slot_.histories[recall.history]), out.values, out.stride / kBlock});
  }

  void add(const op::Keep& keep) {
    Holds operands;
    const Source in = values_.stored(keep.in, operands);
    plan_.stages.emplace_back(HistoryStage{in, slot_part(slot_.histories[keep.history]), nullptr, in.stride / kBlock});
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
    for (; std::ssize(linears) < std::min(most, kMaxProducts) && next_ + 1 < std::ssize(pass_.ops); ++next_) {
      const auto* following = std::get_if<op::Linear>(&pass_.ops[next_ + 1]);
      if (following == nullptr || following->in != first.in) break;
      linears.push_back(*following);
    }
    return linears;
  }

  void add(const op::Linear& first) {
    const std::vector<op::Linear> linears = take_linears(first);
    const Started started = values_.start(first.in);
    const std::int64_t rows = values_.rows_of(started.value.feed.selected);
    std::vector<DeviceMatrix> matrices;
    matrices.reserve(linears.size());
    for (const op::Linear& linear : linears) matrices.push_back(target_.weights.matrices[linear.matrix]);
    ProductStage stage = {};
    stage.feed = started.value.feed;
    Holds inputs;
    for (const op::Linear& linear : linears) {
      Product& product = stage.products[stage.count++];
      product.matrix = target_.weights.matrices[linear.matrix];
      product.part_blocks = plan_.streamed
                                ? streamed_part_blocks(product.matrix.blocks)
                                : tiled_part_blocks(target_.gpu, product.matrix, matrices, static_cast<int>(rows));
      const Source out = values_.define_stored(linear.out, product.parts());
      Value& result = values_[linear.out];
      result.feed.a.scales = product.matrix.output_scales;
      result.feed.a.bias = product.matrix.bias;
      started.defer_norm(result);
      product.out = out.values;
      product.part_stride = out.part_stride;
      if (plan_.streamed) {
        product.staged = values_.take<StagedBlock>(rows * product.matrix.blocks, inputs);
        continue;
      }
      product.wide = takes_wide_input(target_.gpu, product.matrix, static_cast<int>(rows));
      const std::int64_t input_rows = round_up(rows, product.wide ? kWideRows : 1);
      product.input = values_.take<std::uint16_t>(input_rows * product.matrix.blocks * kBlock, inputs);
      product.row_scales = values_.take<float>(rows, inputs);
    }
    plan_.stages.emplace_back(stage);
  }

  void add(const OneOf<op::CacheKeys, op::Attention, op::ChooseKeys, op::LatentAttention> auto& operation) {
    AttentionPlanner(target_, values_, plan_).add(operation);
  }

  /// Lets the delta net before this one prefetch its state.
  void announce_state(const DeltaStage& stage) {
    for (Stage& earlier : std::views::reverse(plan_.stages)) {
      auto* delta = std::get_if<DeltaStage>(&earlier);
      if (delta == nullptr) continue;
      if (delta->shape.value_heads == stage.shape.value_heads) delta->next_state = stage.state;
      return;
    }
  }

  void add(const op::DeltaNet& net) {
    Holds operands;
    DeltaStage stage = {};
    for (SourceSlice* input = stage.inputs; const Slice& slice : {net.q, net.k, net.v, net.z, net.a, net.b}) {
      *input++ = {values_.stored(slice.buffer, operands), slice.offset, slice.stride};
    }
    stage.shape = net.shape;
    stage.conv = target_.weights.vectors[net.conv];
    stage.a_log = target_.weights.vectors[net.a_log];
    stage.dt_bias = target_.weights.vectors[net.dt_bias];
    stage.norm = head_norm(target_.weights, net.norm);
    stage.state = slot_part(slot_.states[net.state]);
    const Source out = values_.define_stored(net.out);
    stage.out = out.values;
    stage.out_stride = out.stride;
    if (plan_.streamed) {
      announce_state(stage);
    } else {
      const std::int64_t chunks = most_state_chunks(plan_.rows);
      stage.key_chunks = values_.take<KeyChunk>(chunks * net.shape.key_heads, operands);
      stage.value_chunks = values_.take<ValueChunk>(chunks * net.shape.value_heads, operands);
    }
    plan_.stages.emplace_back(stage);
  }

  /// The router's product has usually stored the experts' input on its way. If not, a stage does.
  Feed as_one_load(const Started& started, Holds& holds) {
    const Feed& feed = started.value.feed;
    if (feed.is_one_load()) return feed;
    const Value stored = values_.make_stored({started.width, feed.selected});
    holds.insert(holds.end(), stored.holds.begin(), stored.holds.end());
    plan_.stages.emplace_back(StoreStage{feed, stored.feed.a.values, {}});
    return stored.feed;
  }

  void split_streamed(ExpertStage& stage) const {
    stage.part_blocks = streamed_part_blocks(stage.input_blocks());
    stage.parts = ceil_div(stage.input_blocks(), stage.part_blocks);
    for (int rows = 1; rows <= kStepRows; ++rows) stage.slices[rows - 1] = expert_slices(target_.gpu, stage, rows);
  }

  /// `inputs` holds what only this stage needs.
  void take_tiled_inputs(ExpertStage& stage, std::uint64_t encodings, Holds& inputs) {
    const std::int64_t rows = values_.rows_of(stage.feed.selected) * stage.uses * stage.matrices_in_stage();
    stage.encodings = encodings;
    stage.input = values_.take<std::uint16_t>(rows * stage.input_blocks() * kBlock, inputs);
    stage.row_scales = values_.take<float>(rows, inputs);
  }

  void add(const op::Experts& experts) {
    Holds both;  // What lasts from the first stage to the second.
    ExpertStage stage = {};
    stage.activation = experts.activation;
    stage.limited = experts.limits.has_value();
    stage.limits = experts.limits.value_or(GateLimits{});
    stage.routing = experts.routing;
    stage.scoring = experts.scoring;
    if (experts.choice_bias) stage.choice_bias = target_.weights.vectors[*experts.choice_bias];
    if (experts.gains) stage.gains = target_.weights.vectors[*experts.gains];
    stage.uses = experts.routing.chosen + (experts.shared ? 1 : 0);
    const Borrowed* borrowed = program_.borrowing(experts.first_matrix);
    const DeviceMatrix* table = borrowed != nullptr ? target_.borrowed_table : target_.weights.table;
    stage.matrices = address_in<DeviceMatrix>(reinterpret_cast<const std::byte*>(table),
                                              std::int64_t{sizeof(DeviceMatrix)} * experts.first_matrix);
    stage.router = values_.stored(experts.router, both);
    if (experts.shared_gate) {
      stage.shared_gate = values_.stored(experts.shared_gate->buffer, both);
      stage.shared_gate_channel = experts.shared_gate->offset;
    }
    std::array<std::uint64_t, 2> encodings = {};  // For each stage.
    for (int i = 0; i < experts.matrices(); ++i) {
      const DeviceMatrix& matrix = target_.weights.matrices[experts.first_matrix + i];
      const bool down = i % kExpertMatrices == kExpertDown;
      encodings.at(down ? 1 : 0) |= matrix.encoding.bit();
      if (down) stage.inner_blocks = std::max(stage.inner_blocks, matrix.blocks);
    }
    const Started started = values_.start(experts.in);
    stage.feed = plan_.streamed ? as_one_load(started, both) : started.value.feed;
    const std::int64_t rows = values_.rows_of(stage.feed.selected);

    if (plan_.streamed) split_streamed(stage);
    const Buffer inner_shape = {stage.uses * 2 * stage.inner_blocks * kBlock, stage.feed.selected};
    Value inner = values_.make_stored(inner_shape, plan_.streamed ? stage.parts : 1);
    started.defer_norm(inner);
    stage.inner = inner.feed.a;
    if (Holds inputs; !plan_.streamed) {
      const bool any_plain = ((encodings[0] | encodings[1]) & Encoding{Family::kPlain, kPlainHalfBits}.bit()) != 0;
      stage.tile_rows = expert_tile_rows(stage, any_plain, rows);
      stage.routes = values_.take<Route>(rows * stage.uses, both);
      stage.order = values_.take<int>(rows * stage.uses, both);
      stage.tiles = values_.take<ExpertTile>(stage.most_tiles(static_cast<int>(rows)), both);
      stage.tile_count = values_.take<int>(1, both);
      stage.products = stage.inner.values;
      take_tiled_inputs(stage, encodings[0], inputs);
    }
    if (borrowed != nullptr) plan_.fetched[plan_.stages.size()] = *borrowed;
    plan_.stages.emplace_back(stage);

    stage.down = true;
    if (plan_.streamed) {
      split_streamed(stage);
    } else {
      stage.products = values_.take<float>(rows * stage.uses * stage.output_blocks() * kBlock, both);
      take_tiled_inputs(stage, encodings[1], both);
    }
    stage.out = values_.define_stored(experts.out, plan_.streamed ? stage.uses * stage.parts : 1);
    plan_.stages.emplace_back(stage);
  }

  const PlanTarget& target_;
  const Program& program_;
  const Pass& pass_;
  SlotLayout slot_;
  int next_ = 0;
  Plan plan_;
  PlanValues values_;
  std::vector<Value> sent_;  // They keep their room to the end.
};

}  // namespace

std::vector<Plan> make_plans(const PlanTarget& target, const Pass& pass, int max_rows) {
  std::vector<Plan> plans;
  if (pass.lengths == StepLengths::kLong) {
    if (max_rows > kMostShortRows) plans.push_back(Planner(target, pass, max_rows).run());
    return plans;
  }
  max_rows = pass.most_rows(max_rows);
  // Only the tiled kernels let a row see those after it.
  if (target.weights.program.longest_span > 1) max_rows = std::max(max_rows, kStepRows + 1);
  if (pass.drafts) max_rows = std::min(max_rows, kMaxOutputs);
  // Plans for fewer rows cut their products into more parts, to keep the GPU full.
  for (const int rows : {kDecodeBands[0], kDecodeBands[1], kDecodeBands[2], 256, 512, max_rows}) {
    plans.push_back(Planner(target, pass, rows).run());
    if (rows >= max_rows) break;
  }
  return plans;
}

}  // namespace trelliq::cuda
