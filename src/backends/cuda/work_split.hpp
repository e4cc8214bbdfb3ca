#pragma once

// How products are cut up to fill a GPU.

#include <cstdint>

#include "backends/cuda/expert_stage.hpp"
#include "backends/cuda/runtime.hpp"

namespace trelliq::cuda {

/// The blocks of inputs in each part of a product in the step kernel.
int streamed_part_blocks(int blocks);

bool takes_wide_product(const Gpu& gpu, std::int64_t rows);

/// The same for the tiled kernels, in a stage whose products together have `tiles` tiles of outputs.
int tiled_part_blocks(const Gpu& gpu, const DeviceMatrix& matrix, int tiles, std::int64_t rows);

/// ExpertStage::slices for a step of this many rows.
int expert_slices(const Gpu& gpu, const ExpertStage& stage, int rows);

/// ExpertStage::tile_rows for steps of up to this many rows.
int expert_tile_rows(const ExpertStage& stage, bool any_plain, std::int64_t rows);

}  // namespace trelliq::cuda
