#pragma once

// The kernels' entry points. They only queue work, and report failures as exceptions.

#include <span>

#include "backends/cuda/runtime.hpp"
#include "backends/cuda/step_schedule.hpp"
#include "backends/draw.hpp"
#include "backends/loan.hpp"
#include "core/dtype.hpp"

namespace trelliq::cuda {

/// The architecture, such as 90, of the code that the current GPU would run; 0 if this build has none for it.
int compiled_architecture();

/// A rectangle of units.
struct Piece {
  int first_block;
  int blocks;
  int first_tile;
  int tiles;
};

/// `tiles` is the piece's part of the stored trellis.
void pack_trellis(const DeviceMatrix& matrix, Piece piece, const void* tiles, cudaStream_t stream);

/// Fills the units of matrices that follow each other without gaps, there as in `lent`. All pointers are the device's.
void pack_lent(const DeviceMatrix* matrices, int count, const std::byte* lent, HostTrellis layout, cudaStream_t stream);

struct PlainRows {
  const void* data;  ///< The stored rows, from the piece's first output on.
  DType dtype;
  int rows;
  int stride;
  int inputs;
};
void pack_plain(const DeviceMatrix& matrix, Piece piece, PlainRows rows, cudaStream_t stream);

/// The ring slots for each warp that fit in this much shared memory.
int ring_slots_within(int shared_bytes, int slot_bytes);
/// Runs a whole step of at most kStepRows rows.
void launch_step(const StepSchedule& schedule, const StepView& step, const Gpu& gpu, cudaStream_t stream);

/// For the tiled kernels, which run a stage each. The counts size the grids, and may exceed the step's own.
struct TiledLaunch : Queue {
  StepView step;
  StepCounts counts;
  std::uint64_t* row_tickets;  ///< One for each row, zero before and after.

  [[nodiscard]] int rows_of(const Feed& feed) const { return feed.selected ? counts.outputs : counts.rows; }
};

/// The rows in a tile of the tiled product, for at most `rows` rows. Plain weights leave shared memory for fewer.
constexpr int product_tile_rows(Encoding encoding, int rows) {
  if (rows <= 32) return 32;
  return encoding.family == Family::kPlain ? 64 : 128;
}

void launch(const StoreStage& stage, const TiledLaunch& on);
void launch(const RotationStage& stage, const TiledLaunch& on);
void launch(const ConcatStage& stage, const TiledLaunch& on);
void launch(const HistoryStage& stage, const TiledLaunch& on);
void launch(const ProductStage& stage, const TiledLaunch& on);
void launch(const AttentionStage& stage, const TiledLaunch& on);
void launch(const AppendStage& stage, const TiledLaunch& on);
void launch(const DeltaStage& stage, const TiledLaunch& on);
void launch(const ExpertStage& stage, const TiledLaunch& on);
void launch(const MapStage& stage, const TiledLaunch& on);
void launch(const NormStage& stage, const TiledLaunch& on);
void launch(const BroadHeadsStage& stage, const TiledLaunch& on);
void launch(const BroadAttentionStage& stage, const TiledLaunch& on);
void launch(const ChoiceStage& stage, const TiledLaunch& on);
void launch(const HeadProductStage& stage, const TiledLaunch& on);
/// The products of an ExpertStage, for at most this many tiles.
void launch_expert_products(const ExpertStage& stage, int tiles, const Queue& queue);
/// The first half of a ProductStage.
void prepare_inputs(const ProductStage& stage, const TiledLaunch& on);

struct RowCount {
  int most;
  const int* on_device;
};
/// The second half.
void multiply(std::span<const Product> products, RowCount rows, const Queue& queue);

constexpr int kWideSharedBytes = 227 * 1024;
/// Whether the code that the current GPU would run has Hopper's MMAs.
bool has_warpgroups();

/// What a thread block of the wide product takes at a time.
struct WideTile {
  int rows;
  int blocks;  ///< Of outputs. With few rows two share each input, or L2 couldn't supply it.
};
constexpr WideTile wide_tile(int rows) {
  if (rows <= 64) return {rows <= 16 ? 16 : rows <= 32 ? 32 : 64, 2};
  return {rows <= 128 ? 128 : kWideRows, 1};
}
/// For products of one encoding that are `wide`. If it `joins` the launch before, of the same stage, both run at once.
void launch_wide(std::span<const Product> products, RowCount rows, bool joins, const Queue& queue);
/// The same without Hopper's MMAs, for trellis weights.
void launch_pooled(std::span<const Product> products, RowCount rows, const Queue& queue);
constexpr WideTile pooled_tile(int rows) {
  return rows <= kWideRows / 2 ? WideTile{kWideRows / 2, 2} : WideTile{kWideRows, 1};
}
/// The tiles of queries, once their heads are prepared.
void launch_wide_attention(const AttentionStage& stage, const TiledLaunch& on);
/// Likewise, for a stage whose rows have one span each, and heads within kBroadestTiledHead.
void launch_broad_prompts(const BroadHeads& heads, const TiledLaunch& on);

/// Draws for `count` outputs from `first` on. All of its pointers are the device's.
struct DrawLaunch {
  const Draw* draws;
  int first;
  int count;
  int drawable;
  unsigned* tickets;  ///< [kMaxOutputs], zero before and after.
  TokenId* drawn;
  Sample* samples;  ///< [kMaxOutputs]
};
void launch_sampling(const SampleStage& stage, const DrawLaunch& launch, cudaStream_t stream);

}  // namespace trelliq::cuda
