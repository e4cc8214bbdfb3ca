#include "backends/cuda/work_split.hpp"

#include <algorithm>
#include <climits>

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

bool takes_wide_product(const Gpu& gpu, std::int64_t rows) { return gpu.wide_products && rows > kWideRows / 2; }

// Enough thread blocks for a few on each multiprocessor, or for the one that the wide kernel has there.
int tiled_part_blocks(const Gpu& gpu, const DeviceMatrix& matrix, int tiles, std::int64_t rows) {
  constexpr int kMostParts = 8;
  const bool wide = takes_wide_product(gpu, rows);
  const int tile_rows = wide ? kWideRows : product_tile_rows(matrix.encoding, static_cast<int>(rows));
  const int wanted = gpu.multiprocessors * (wide ? 1 : rows <= 32 ? 4 : 2);
  const auto parts = static_cast<int>(wanted / (ceil_div(rows, tile_rows) * tiles / (kBlock / kTile)));
  return ceil_div(matrix.blocks, std::clamp(parts, 1, kMostParts));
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
