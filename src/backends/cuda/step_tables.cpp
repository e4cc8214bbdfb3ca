#include "backends/cuda/step_tables.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "backends/cuda/launch.hpp"

namespace trelliq::cuda {
namespace {

/// One part of one product, and the thread blocks that divide its tiles.
struct Strip {
  Share share;
  int unit_bytes;
  int thread_blocks = 1;

  /// What its busiest thread block costs. Decoding takes about as long as reading 3 bits a weight, at any rate.
  [[nodiscard]] std::int64_t load() const {
    const int decoding = Encoding{Family::kMul1, 6}.unit_bytes();
    return std::int64_t{ceil_div(share.tiles, thread_blocks)} * share.blocks * std::max(unit_bytes, decoding);
  }
};

/// No thread block spans two strips, since each strip needs its own input prepared.
void divide(const ProductStage& stage, std::span<Share> shares) {
  std::vector<Strip> strips;
  for (int index = 0; index < stage.count; ++index) {
    const Product& product = stage.products[index];
    for (int part = 0; part < product.parts(); ++part) {
      const int first_block = part * product.part_blocks;
      const int blocks = std::min(product.part_blocks, product.matrix.blocks - first_block);
      strips.push_back({{index, part, first_block, blocks, 0, product.matrix.tiles, 0, kStepWarps / blocks},
                        product.matrix.encoding.unit_bytes()});
    }
  }
  for (std::size_t used = strips.size(); used < shares.size(); ++used) {
    ++std::ranges::max_element(strips, {}, &Strip::load)->thread_blocks;
  }
  auto share = shares.begin();
  for (const Strip& strip : strips) {
    // Rounding up gives the first, which writes, a tile even when there are more thread blocks than tiles.
    const auto start = [&](int block) { return ceil_div(strip.share.tiles * block, strip.thread_blocks); };
    for (int block = 0; block < strip.thread_blocks; ++block, ++share) {
      *share = strip.share;
      share->first_tile = start(block);
      share->tiles = start(block + 1) - start(block);
      share->writes = int{block == 0 && strip.share.product == 0};
    }
  }
}

int slot_bytes(const Gpu& gpu) { return gpu.bulk_copies ? kBulkSlotBytes : kSlotBytes; }

void append_spans(const DeviceMatrix& matrix, const Share& share, int warp, int slot_bytes, std::vector<Span>& spans) {
  for (int start = 0; start < share.tiles; start += kRoundTiles) {
    if (const Span span = share.warp_span(matrix, start, warp, slot_bytes); span.bytes > 0) spans.push_back(span);
  }
}

template <class T>
std::int64_t bytes_of(const std::vector<T>& items) {
  return static_cast<std::int64_t>(std::span(items).size_bytes());
}

}  // namespace

StepTables::StepTables(const Plan& plan, const Gpu& gpu)
    : gpu_(gpu), shares_((plan.stages.size() + 1) * gpu.multiprocessors) {
  const std::size_t thread_blocks = gpu.multiprocessors;
  std::vector<std::vector<Span>> warps(thread_blocks * kStepWarps);
  for (const Stage& stage : plan.stages) {
    const auto shares = std::span(shares_).subspan(stages_.size() * thread_blocks, thread_blocks);
    StageRecord& record = stages_.emplace_back();
    record.dispatch = Dispatch::of(stage);
    std::visit([&](const auto& body) { std::memcpy(record.body, &body, sizeof body); }, stage);
    if (const auto* experts = std::get_if<ExpertStage>(&stage); experts != nullptr && !experts->down) {
      for (auto& spans : warps) spans.emplace_back();
    }
    const auto* products = std::get_if<ProductStage>(&stage);
    if (products == nullptr) continue;
    divide(*products, shares);
    for (std::size_t warp = 0; warp < warps.size(); ++warp) {
      const Share& share = shares[warp / kStepWarps];
      append_spans(products->products[share.product].matrix, share, static_cast<int>(warp % kStepWarps),
                   slot_bytes(gpu), warps[warp]);
    }
  }
  stages_.emplace_back().dispatch = {Dispatch::kEnd};
  for (const auto& spans : warps) spans_per_warp_ = std::max(spans_per_warp_, static_cast<int>(spans.size()) + 1);
  spans_per_warp_ = round_up(spans_per_warp_, kLineSpans);
  spans_.resize(warps.size() * spans_per_warp_);
  for (std::size_t warp = 0; warp < warps.size(); ++warp)
    std::ranges::copy(warps[warp], &spans_[warp * spans_per_warp_]);
}

std::int64_t StepTables::bytes() const { return bytes_of(spans_) + bytes_of(shares_) + bytes_of(stages_); }

StepSchedule StepTables::upload_to(std::byte* memory, cudaStream_t stream) const {
  const auto put = [&]<class T>(const std::vector<T>& items) {
    upload(memory, items.data(), bytes_of(items), stream);
    return reinterpret_cast<const T*>(std::exchange(memory, memory + bytes_of(items)));
  };
  StepSchedule schedule = {};
  schedule.spans = put(spans_);  // The most strictly aligned go first.
  schedule.shares = put(shares_);
  schedule.stages = put(stages_);
  schedule.spans_per_warp = spans_per_warp_;
  schedule.slot_bytes = slot_bytes(gpu_);
  schedule.ring_slots = ring_slots_within(gpu_.shared_bytes, schedule.slot_bytes);
  schedule.bulk_copies = gpu_.bulk_copies;
  return schedule;
}

}  // namespace trelliq::cuda
