// out[part] = (input @ weights) * row_scales for more rows than the step kernel takes, on Hopper.
//
// A thread block stays on its multiprocessor and takes WideTiles in turn. One thread copies blocks of inputs and packed
// weights into a ring. The other warps each decode 16 outputs' weights into registers, as the A operand of a warpgroup
// MMA against all the rows, and decode the next ones while that runs. So weights are never stored in fp16.
//
// Roofline: 2 * rows * inputs * outputs operations on fp16 tensor cores. Decoding takes as long as 80 rows do.

#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/trellis.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace trelliq::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ bool compiled = true;
#else
__device__ bool compiled = false;
#endif

constexpr int kBlockTiles = kBlock / kTile;

/// The thread blocks that take a tile together, each with its own outputs. With the most rows, a pair shares its copies
/// of the inputs, which L2 could hardly supply to each.
TRELLIQ_HOST_DEVICE constexpr int sharers(int tile_rows) { return tile_rows == kWideRows ? 2 : 1; }

template <class Enc, int kRows>
struct Ring {
  static constexpr int kWarps = wide_tile(kRows).blocks * kBlockTiles;
  /// Eight warps need more than their share of registers, and take them from a whole warpgroup.
  static constexpr bool kTradesRegisters = kWarps == kBlockTiles;
  static constexpr int kThreads = kWarps * kWarpSize + (kTradesRegisters ? kGroupThreads : kWarpSize);
  /// Only two whole blocks of plain weights would fit, too few to hide a copy behind, so their slots take one run.
  static constexpr int kRuns = Enc::kFamily == Family::kPlain ? 1 : 2;
  static constexpr int kWarpBytes = Enc::kUnitBytes / 2 * kRuns;
  struct Slot {
    std::byte inputs[kRuns][kRows * kWideRowBytes];
    std::byte units[kWarps][kWarpBytes];
  };
  static_assert(sizeof(Slot) % 1024 == 0);
  static constexpr int kSlots = kWideSharedBytes / (sizeof(Slot) + 16);
  static_assert(kSlots >= 2);

  Slot slots[kSlots];
  uint64_t filled[kSlots];
  uint64_t emptied[kSlots];
};

struct Arguments {
  Product products[kMaxProducts];
  const int* rows;
  int columns;  // The tiles across all the products.
  int parts;
  bool joins;  // Whether the kernel before it took other products of the same stage.
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ void wait_for_inputs(const Arguments& arguments) {
  arguments.joins ? let_next_kernel_start() : wait_for_earlier_kernels();
}

struct Tile {
  const Product* product;
  int first_row;
  int rows;
  int first_tile;
  int warps;  // Those that have outputs.
  int part;
  int first_block;
  int end_block;

  [[nodiscard]] __device__ __forceinline__ const std::byte* units(int block) const {
    return product->matrix.units + product->matrix.unit_offset(block, first_tile);
  }
};

/// Thread blocks that run together take the same weights for different rows, so each is read from memory once.
template <int kRows, int kWarps, class Use>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, int rows, const Use& use) {
  const int row_tiles = ceil_div(rows, kRows);
  constexpr int kSharers = sharers(kRows);
  for (int index = blockIdx.x / kSharers; index < row_tiles * arguments.columns * arguments.parts;
       index += gridDim.x / kSharers) {
    Tile tile = {.product = arguments.products, .first_row = index % row_tiles * kRows};
    tile.rows = min(kRows, rows - tile.first_row);
    tile.first_tile = index / row_tiles % arguments.columns * kSharers * kWarps;
    while (tile.first_tile >= tile.product->matrix.tiles)
      tile.first_tile -= round_up(tile.product++->matrix.tiles, kSharers * kWarps);
    tile.first_tile += blockIdx.x % kSharers * kWarps;
    tile.warps = min(kWarps, tile.product->matrix.tiles - tile.first_tile);
    tile.part = index / row_tiles / arguments.columns;
    tile.first_block = tile.part * tile.product->part_blocks;
    tile.end_block = min(tile.first_block + tile.product->part_blocks, tile.product->matrix.blocks);
    use(tile);
  }
}

/// Rows beyond the step's and warps beyond the matrix's are left as they are: their results aren't stored.
template <class Enc, int kRows>
__device__ __forceinline__ void fill_slot(typename Ring<Enc, kRows>::Slot& slot, CopyBarrier filled, const Tile& tile,
                                          int first_run) {
  constexpr int kRuns = Ring<Enc, kRows>::kRuns;
  constexpr int kWarpBytes = Ring<Enc, kRows>::kWarpBytes;
  const int run_bytes = tile.rows * kWideRowBytes;
  filled.expect(kRuns * run_bytes + tile.warps * kWarpBytes);
  const std::byte* units = tile.units(first_run / 2);
  if constexpr (kRuns == 1) {
    for (int i = 0; i < tile.warps; ++i)
      filled.copy_expected(slot.units[i], units + (2 * i + first_run % 2) * kWarpBytes, kWarpBytes);
  } else if constexpr (kRows < kWideRows) {
    filled.stream_expected(slot.units, units, tile.warps * kWarpBytes);
  } else if (tile.warps > 0) {
    filled.copy_expected(slot.units, units, tile.warps * kWarpBytes);
  }
  for (int run = 0; run < kRuns; ++run) {
    const std::byte* inputs = tile.product->wide_input(tile.first_row, first_run / 2, first_run % 2 + run);
    if constexpr (sharers(kRows) == 1) {
      filled.copy_expected(slot.inputs[run], inputs, run_bytes);
    } else {
      const int own = blockIdx.x % 2 * run_bytes / 2;
      copy_to_pair(filled, slot.inputs[run] + own, inputs + own, run_bytes / 2);
    }
  }
}

template <class Enc, int kRows>
__device__ __forceinline__ void fill_ring(const Arguments& arguments, int rows, Ring<Enc, kRows>& ring) {
  using Own = Ring<Enc, kRows>;
  RingPlace<Own::kSlots> place;
  bool waited = false;
  for_each_tile<kRows, Own::kWarps>(arguments, rows, [&](const Tile& tile) {
    if (!waited) {
      // About what memory can bring while the inputs are prepared.
      constexpr int kEarlyBlocks = 4;
      for (int block = tile.first_block; block < min(tile.end_block, tile.first_block + kEarlyBlocks); ++block) {
        if (tile.warps > 0) prefetch_to_l2(tile.units(block), tile.warps * Enc::kUnitBytes);
      }
      wait_for_inputs(arguments);
      waited = true;
    }
    for (int first_run = 2 * tile.first_block; first_run < 2 * tile.end_block; first_run += Own::kRuns) {
      barrier_at(ring.emptied[place.slot]).wait(place.parity ^ 1);
      fill_slot<Enc, kRows>(ring.slots[place.slot], barrier_at(ring.filled[place.slot]), tile, first_run);
      place.advance();
    }
  });
  // The partner arrives at these barriers, so they must outlast its work.
  for (int i = 0; sharers(kRows) > 1 && i < Own::kSlots; ++i, place.advance())
    barrier_at(ring.emptied[place.slot]).wait(place.parity ^ 1);
}

template <int kEights>
__device__ __forceinline__ void store_sums(const Tile& tile, float (&sums)[kEights][4], int warp) {
  const Product& product = *tile.product;
  const auto row_of = [first = 2 * (lane_id() % 4)](int i) { return first + i / 2 * 8 + i % 2; };
  // In a loop of its own, or each load would wait for the stores before it.
  const float* scales = product.row_scales + tile.first_row;
#pragma unroll
  for (int i = 0; i < 2 * kEights; ++i) {
    const float scale = row_of(i) < tile.rows ? scales[row_of(i)] : 0;
    sums[i / 2][i % 2] *= scale;
    sums[i / 2][2 + i % 2] *= scale;
  }
  const int stride = product.matrix.tiles * kTile;
  float* out = product.out + tile.part * product.part_stride + static_cast<size_t>(tile.first_row) * stride +
               (tile.first_tile + warp) * kTile + lane_id() / 4;
#pragma unroll
  for (int i = 0; i < 2 * kEights; ++i) {
    if (row_of(i) >= tile.rows) continue;
    out[row_of(i) * stride] = sums[i / 2][i % 2];
    out[row_of(i) * stride + 8] = sums[i / 2][2 + i % 2];
  }
}

template <class Enc, int kRows>
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, int rows, Ring<Enc, kRows>& ring) {
  using Own = Ring<Enc, kRows>;
  constexpr int kRuns = Own::kRuns;
  const int warp = warp_id();
  RingPlace<Own::kSlots> place;
  wait_for_inputs(arguments);
  const auto release = [&](int slot) {
    if constexpr (sharers(kRows) == 1) {
      // Every lane arrives for its own reads, which is an order that racecheck can follow.
      barrier_at(ring.emptied[slot]).arrive();
    } else {
      __syncwarp();
      if (lane_id() < 2) arrive_in_pair(barrier_at(ring.emptied[slot]), lane_id());
    }
  };
  for_each_tile<kRows, Own::kWarps>(arguments, rows, [&](const Tile& tile) {
    const exl3::Scramble scramble = tile.product->matrix.scramble;
    float sums[kRows / 8][4] = {};
    pin_sums(sums);
    int previous = -1;
    for (int block = tile.first_block; block < tile.end_block; ++block) {
#pragma unroll
      for (int runs = 0; runs < 2; runs += kRuns, place.advance()) {
        barrier_at(ring.filled[place.slot]).wait(place.parity);
        const auto& slot = ring.slots[place.slot];
        const Unit<Enc> unit(slot.units[warp], scramble);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          uint4 a[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) a[j] = pinned(unit.operand(run, j));
          open_mma_batch();
#pragma unroll
          for (int j = 0; j < 4; ++j)
            start_mma(sums, a[j], swizzled_operand(shared_address(slot.inputs[run]) + 32 * j));
          close_mma_batch();
          wait_for_mma_batches<1>();
          if (run == 0 && previous >= 0) release(previous);
        }
        previous = place.slot;
      }
    }
    wait_for_mma_batches<0>();
    pin_sums(sums);
    release(previous);
    if (warp < tile.warps) store_sums(tile, sums, warp);
  });
  if (arguments.joins) wait_for_earlier_kernels();
}

#endif

template <class Enc, int kRows>
__global__ __launch_bounds__((Ring<Enc, kRows>::kThreads),
                             1) void wide_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Own = Ring<Enc, kRows>;
  extern __shared__ __align__(1024) std::byte shared[];
  auto& ring = *reinterpret_cast<Own*>(shared);
  const int rows = uniform(*arguments.rows);
  if (threadIdx.x < Own::kSlots) {
    barrier_at(ring.filled[threadIdx.x]).init(1);
    barrier_at(ring.emptied[threadIdx.x]).init(Own::kWarps * (sharers(kRows) == 1 ? kWarpSize : 2));
  }
  __syncthreads();
  if constexpr (sharers(kRows) > 1) meet_partner();
  if (warp_id() < Own::kWarps) {
    if constexpr (Own::kTradesRegisters) grow_registers<232>();
    multiply_tiles(arguments, rows, ring);
  } else {
    if constexpr (Own::kTradesRegisters) shrink_registers<40>();
    if (threadIdx.x == Own::kWarps * kWarpSize) fill_ring(arguments, rows, ring);
  }
#endif
}

/// With the smallest tiles, from kRows up, that hold `tile_rows`.
template <class Enc, int kRows = 16>
void launch_tiles(const Arguments& arguments, int tile_rows, int tiles, const Queue& queue) {
  if constexpr (kRows < kWideRows) {
    if (kRows < tile_rows) return launch_tiles<Enc, 2 * kRows>(arguments, tile_rows, tiles, queue);
  }
  LaunchShape shape = {std::min(tiles, queue.gpu.multiprocessors / sharers(kRows)) * sharers(kRows),
                       Ring<Enc, kRows>::kThreads, sizeof(Ring<Enc, kRows>)};
  shape.cluster = sharers(kRows);
  launch_early(wide_kernel<Enc, kRows>, shape, queue, arguments);
}

}  // namespace

bool has_warpgroups() {
  bool result = false;
  check(cudaMemcpyFromSymbol(&result, compiled, sizeof result), "loading the kernels");
  return result;
}

void launch_wide(std::span<const Product> products, RowCount rows, bool joins, const Queue& queue) {
  const WideTile tile = wide_tile(rows.most);
  Arguments arguments = {
      .products = {}, .rows = rows.on_device, .columns = 0, .parts = products.front().parts(), .joins = joins};
  for (int i = 0; const Product& product : products) {
    arguments.products[i++] = product;
    arguments.columns += ceil_div(product.matrix.tiles, sharers(tile.rows) * tile.blocks * kBlockTiles);
  }
  const int tiles = ceil_div(rows.most, tile.rows) * arguments.columns * arguments.parts;
  with_encoding(products.front().matrix.encoding,
                [&]<class Enc>(Enc) { launch_tiles<Enc>(arguments, tile.rows, tiles, queue); });
}

}  // namespace trelliq::cuda
