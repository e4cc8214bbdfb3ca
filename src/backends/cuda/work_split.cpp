#include "backends/cuda/work_split.hpp"

#include <algorithm>
#include <climits>
#include <ranges>

#include "backends/cuda/launch.hpp"

namespace trelliq::cuda {

// More parts cost the next stage more loads, and a part that doesn't divide 16 leaves warps idle.
int streamed_part_blocks(int blocks) {
  const int fewest = ceil_div(blocks, kStepWarps);
  for (int parts = fewest; parts <= 2 * fewest; ++parts) {
    const int width = ceil_div(blocks, parts);
    if (kStepWarps / width * width >= kStepWarps * 7 / 8) return width;
  }
  return ceil_div(blocks, fewest);
}

namespace {

constexpr int kMostTiledParts = 8;

/// A multiprocessor takes one tile at a time, so the last wave may leave most of the GPU idle. Costs are in
/// blocks of inputs: starting and storing a tile takes about 3, and the next stage reads 32 tiles in the time of 1.
int wide_parts(const Gpu& gpu, int blocks, int tiles) {
  const auto cost = [&](int parts) {
    return ceil_div(tiles * parts, gpu.multiprocessors) * (ceil_div(blocks, parts) + 3) + parts * tiles / 32;
  };
  constexpr int kMostTiles = 384;  // 48 MiB of working memory.
  return std::ranges::min(std::views::iota(1, std::clamp(kMostTiles / tiles, 1, kMostTiledParts) + 1), {}, cost);
}

}  // namespace

bool takes_wide_input(const Gpu& gpu, const DeviceMatrix& matrix, int rows) {
  return gpu.warpgroups || (matrix.encoding.family != Family::kPlain && rows > product_tile_rows(matrix.encoding, 1));
}

int tiled_part_blocks(const Gpu& gpu, const DeviceMatrix& matrix, std::span<const DeviceMatrix> stage, int rows) {
  // A band has one split, so that a row keeps its bits. Its smallest tiles need the most parts.
  if (gpu.warpgroups && rows == kMaxOutputs) rows /= 2;
  const bool wide = takes_wide_input(gpu, matrix, rows);
  WideTile tile = {product_tile_rows(matrix.encoding, rows), 1};
  if (wide) tile = gpu.warpgroups ? wide_tile(rows) : pooled_tile(rows);
  int tiles = 0;  // Those of one encoding usually share a launch.
  for (const DeviceMatrix& other : stage) {
    if (other.encoding != matrix.encoding) continue;
    tiles += ceil_div(rows, tile.rows) * ceil_div(other.tiles * kTile, tile.blocks * kBlock);
  }
  if (wide) return ceil_div(matrix.blocks, wide_parts(gpu, matrix.blocks, tiles));
  const int wanted = gpu.multiprocessors * (rows <= 32 ? 4 : 2);
  return ceil_div(matrix.blocks, std::clamp(wanted / tiles, 1, kMostTiledParts));
}

// The cost is the busiest warp's units. Finding an expert and preparing its input take about as long as ten.
int expert_slices(const Gpu& gpu, const ExpertStage& stage, int rows) {
  constexpr int kTaskUnits = 10;
  const int granules = stage.output_blocks() * (kBlock / kTile) / stage.granule();
  int best = 1;
  for (int slices = 1, least = INT_MAX; slices <= std::min(granules, gpu.multiprocessors); ++slices) {
    const int units = ceil_div(ceil_div(granules, slices) * stage.granule(), kStepWarps / stage.part_blocks);
    const int cost = ceil_div(stage.tasks(rows, slices), gpu.multiprocessors) * (kTaskUnits + units);
    if (cost < least) best = slices;
    least = std::min(least, cost);
  }
  return best;
}

// Small tiles decode an expert's weights more often, and large ones multiply more rows that aren't there.
int expert_tile_rows(const ExpertStage& stage, bool any_plain, std::int64_t rows) {
  constexpr int kFewUses = 64;
  const auto usual = static_cast<int>(rows * stage.routing.chosen / stage.routing.experts);
  const Encoding encoding = {any_plain ? Family::kPlain : Family::kMul1, 0};
  return product_tile_rows(encoding, usual <= kFewUses ? 1 : usual);
}

}  // namespace trelliq::cuda
