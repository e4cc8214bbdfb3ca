#pragma once

// The step kernel's instructions: one block of 16 warps on each multiprocessor runs every stage of a step.
//
// A product is cut both ways. A thread block takes one part of the inputs, at most 16 blocks of 128, and a range of
// output tiles. Each warp keeps one block's activations in registers and streams that block's units past them:
//
//                  tiles of thread block 0 | of thread block 1 | ...
//   part 0  warp 0   u u u u u u u u u u u | u u u u u u u u u |
//           warp 1   u u u u u u u u u u u | u u u u u u u u u |
//           ...
//   part 1  warp 0   tiles of thread block 66 | ...
//
// With 8 blocks or fewer in a part, several groups of warps divide the tiles.

#include <cstddef>
#include <cstdint>
#include <variant>

#include "backends/cuda/broad_stages.hpp"
#include "backends/cuda/delta_stage.hpp"
#include "backends/cuda/expert_stage.hpp"
#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

constexpr int kStepWarps = 16;
constexpr int kStepThreads = kStepWarps * kWarpSize;
/// The tiles whose sums fit in shared memory at once, in whole blocks.
constexpr int kRoundTiles = 56;

constexpr int kSlotBytes = 2048;
/// With bulk copies there is room for more, and a warp spends less on passing from slot to slot.
constexpr int kBulkSlotBytes = 3072;
constexpr int kMaxRingSlots = 3;
constexpr int kScratchBytes = 32768;

/// What is copied into a slot of a warp's ring: whole units, or half of a plain one.
TRELLIQ_HOST_DEVICE inline int chunk_bytes(Encoding encoding, int slot_bytes) {
  const int unit = encoding.unit_bytes();
  return unit > slot_bytes ? unit / 2 : quick_div(slot_bytes, unit) * unit;
}

/// Weights that a warp reads in one run. A span of no bytes ends its list, or holds it back for experts.
struct alignas(16) Span {
  const std::byte* from;
  int bytes;
  int chunk;
};

/// A warp reads its list this many at a time.
constexpr int kLineSpans = kWarpSize * sizeof(int) / sizeof(Span);

struct TileRange {
  int first;
  int count;
};

/// One thread block's work in a product stage.
struct alignas(16) Share {
  int product;
  int part;
  int first_block;
  int blocks;
  int first_tile;
  int tiles;   ///< 0 if it has none.
  int writes;  ///< Whether it is the one that writes this part's Feed::kept and Feed::squares.
  int groups;  ///< kStepWarps / blocks.

  // One group is the usual case, and needs no division.
  [[nodiscard]] TRELLIQ_HOST_DEVICE int group_of(int warp) const {
    return groups == 1 ? int{warp >= blocks} : quick_div(warp, blocks);
  }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int block_of(int warp) const { return warp - group_of(warp) * blocks; }

  [[nodiscard]] TRELLIQ_HOST_DEVICE int round_tiles(int start) const {
    return tiles - start < kRoundTiles ? tiles - start : kRoundTiles;
  }

  /// A warp's tiles, counted from `start`, in the round that begins there.
  [[nodiscard]] TRELLIQ_HOST_DEVICE TileRange warp_tiles(int start, int warp) const {
    const int count = round_tiles(start);
    if (groups == 1) return {0, warp < blocks ? count : 0};
    const int group = group_of(warp);
    const int first = quick_div(count * group, groups);
    return {first, group < groups ? quick_div(count * (group + 1), groups) - first : 0};
  }

  /// And their weights.
  [[nodiscard]] TRELLIQ_HOST_DEVICE Span warp_span(const DeviceMatrix& matrix, int start, int warp,
                                                   int slot_bytes) const {
    const TileRange own = warp_tiles(start, warp);
    return {matrix.units + matrix.unit_offset(first_block + block_of(warp), first_tile + start + own.first),
            own.count * matrix.encoding.unit_bytes(), chunk_bytes(matrix.encoding, slot_bytes)};
  }
};

using Stage = std::variant<StoreStage, RotationStage, ConcatStage, HistoryStage, ProductStage, AttentionStage,
                           AppendStage, DeltaStage, ExpertStage, MapStage, NormStage, BroadHeadsStage,
                           BroadAttentionStage, ChoiceStage, HeadProductStage>;

template <class Body>
constexpr int kStageKind = static_cast<int>(Stage(std::in_place_type<Body>).index());

/// What chooses the function for a stage, in one register.
struct Dispatch {
  static constexpr int kEnd = 0xFF;  ///< The kind after the last.
  int bits;

  static Dispatch of(const Stage& stage) {
    const auto kind = static_cast<int>(stage.index());
    const auto* attention = std::get_if<AttentionStage>(&stage);
    if (attention == nullptr) return {kind};
    return {kind | int{attention->has_plain_scores()} << 8 | static_cast<int>(attention->format.kind) << 9 |
            attention->partials.shape.head_dim << 16};
  }

  [[nodiscard]] TRELLIQ_HOST_DEVICE int kind() const { return bits & 0xFF; }
  // For attention.
  [[nodiscard]] TRELLIQ_HOST_DEVICE bool plain_scores() const { return (bits >> 8 & 1) != 0; }
  [[nodiscard]] TRELLIQ_HOST_DEVICE CacheKind cache_kind() const { return static_cast<CacheKind>(bits >> 9 & 0x7F); }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int head_dim() const { return bits >> 16; }
};

/// A stage as the kernel reads it.
struct alignas(16) StageRecord {
  alignas(8) std::byte body[sizeof(Stage)];  // NOLINT(*-avoid-c-arrays)
  Dispatch dispatch;
};

struct StepSchedule {
  const StageRecord* stages;  ///< They end with one of kind Dispatch::kEnd.
  const Share* shares;        ///< [stage][thread block]
  const Span* spans;          ///< [thread block][warp][spans_per_warp]
  int spans_per_warp;
  int ring_slots;
  int slot_bytes;
  bool bulk_copies;
};

}  // namespace trelliq::cuda
