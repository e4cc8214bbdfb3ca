// out[part] = (input @ weights) * row_scales for prompts, on Hopper.
//
// A thread block stays on its multiprocessor and takes tiles of 256 rows by 128 outputs in turn. One thread copies
// blocks of inputs and packed weights into a ring. Eight warps each decode 16 outputs' weights into registers, as the
// A operand of a warpgroup MMA against all the rows, and decode the next ones while that runs. So weights are never
// stored in fp16, and decoding costs no time.
//
// Roofline: 2 * rows * inputs * outputs operations on fp16 tensor cores. Decoding takes 35 of the 128 cycles of an MMA.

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

constexpr int kComputeWarps = kBlock / kTile;
constexpr int kThreads = kComputeWarps * kWarpSize + kGroupThreads;
constexpr int kRunBytes = kWideRows * kWideRowBytes;

template <class Enc>
struct Ring {
  /// Only two whole blocks of plain weights would fit, too few to hide a copy behind, so their slots take one run.
  static constexpr int kRuns = Enc::kFamily == Family::kPlain ? 1 : 2;
  struct Slot {
    std::byte inputs[kRuns][kRunBytes];
    std::byte units[kComputeWarps][Enc::kUnitBytes / 2 * kRuns];
  };
  static_assert(sizeof(Slot) % 1024 == 0);
  static constexpr int kSlots = (kWideSharedBytes - 64) / sizeof(Slot);
  static_assert(kSlots >= 2);

  Slot slots[kSlots];
  uint64_t filled[kSlots];
  uint64_t emptied[kSlots];
};

struct Arguments {
  Product products[kMaxProducts];
  int rows;
  int output_blocks;  // Of all the products.
  int parts;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Tile {
  const Product* product;
  int row_tile;
  int rows;
  int first_tile;
  int part;
  int first_block;
  int end_block;
};

/// Thread blocks that run together take the same weights for different rows, so each is read from memory once.
template <class Use>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, const Use& use) {
  const int row_tiles = ceil_div(arguments.rows, kWideRows);
  for (int index = blockIdx.x; index < row_tiles * arguments.output_blocks * arguments.parts; index += gridDim.x) {
    Tile tile = {.product = arguments.products, .row_tile = index % row_tiles};
    tile.rows = min(kWideRows, arguments.rows - tile.row_tile * kWideRows);
    tile.first_tile = index / row_tiles % arguments.output_blocks * kComputeWarps;
    while (tile.first_tile >= tile.product->matrix.tiles) tile.first_tile -= tile.product++->matrix.tiles;
    tile.part = index / row_tiles / arguments.output_blocks;
    tile.first_block = tile.part * tile.product->part_blocks;
    tile.end_block = min(tile.first_block + tile.product->part_blocks, tile.product->matrix.blocks);
    use(tile);
  }
}

template <int kSlots>
struct RingPlace {
  int slot = 0;
  int parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

template <class Enc>
__device__ __forceinline__ void fill_ring(const Arguments& arguments, Ring<Enc>& ring) {
  constexpr int kRuns = Ring<Enc>::kRuns;
  RingPlace<Ring<Enc>::kSlots> place;
  for_each_tile(arguments, [&](const Tile& tile) {
    const DeviceMatrix& matrix = tile.product->matrix;
    // Rows beyond the step's are left as they are: their results aren't stored.
    const int run_bytes = tile.rows * kWideRowBytes;
    for (int first_run = 2 * tile.first_block; first_run < 2 * tile.end_block; first_run += kRuns, place.advance()) {
      barrier_at(ring.emptied[place.slot]).wait(place.parity ^ 1);
      auto& slot = ring.slots[place.slot];
      const CopyBarrier filled = barrier_at(ring.filled[place.slot]);
      filled.expect(kRuns * run_bytes + sizeof slot.units);
      const std::byte* units = matrix.units + matrix.unit_offset(first_run / 2, tile.first_tile);
      if constexpr (kRuns == 2) {
        filled.copy_expected(slot.units, units, sizeof slot.units);
      } else {
        constexpr int kBytes = sizeof slot.units[0];
        for (int i = 0; i < kComputeWarps; ++i)
          filled.copy_expected(slot.units[i], units + (2 * i + first_run % 2) * kBytes, kBytes);
      }
      for (int run = 0; run < kRuns; ++run) {
        const std::byte* inputs =
            tile.product->wide_input(tile.row_tile * kWideRows, first_run / 2, first_run % 2 + run);
        filled.copy_expected(slot.inputs[run], inputs, run_bytes);
      }
    }
  });
}

__device__ __forceinline__ void store_sums(const Tile& tile, const float (&sums)[kWideRows / 8][4], int warp) {
  const Product& product = *tile.product;
  const int stride = product.matrix.tiles * kTile;
  const int first_row = 2 * (lane_id() % 4);
  const float* scales = product.row_scales + tile.row_tile * kWideRows;
  float* out = product.out + tile.part * product.part_stride + static_cast<size_t>(tile.row_tile) * kWideRows * stride +
               (tile.first_tile + warp) * kTile + lane_id() / 4;
#pragma unroll
  for (int i = 0; i < kWideRows / 4; ++i) {
    const int row = first_row + i / 2 * 8 + i % 2;
    if (row >= tile.rows) continue;
    const float scale = __ldg(scales + row);
    out[row * stride] = sums[i / 2][i % 2] * scale;
    out[row * stride + 8] = sums[i / 2][2 + i % 2] * scale;
  }
}

template <class Enc>
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, Ring<Enc>& ring) {
  constexpr int kRuns = Ring<Enc>::kRuns;
  const int warp = warp_id();
  RingPlace<Ring<Enc>::kSlots> place;
  // Every lane arrives for its own reads, which is an order that racecheck can follow.
  const auto release = [&](int slot) { barrier_at(ring.emptied[slot]).arrive(); };
  for_each_tile(arguments, [&](const Tile& tile) {
    const exl3::Scramble scramble = tile.product->matrix.scramble;
    float sums[kWideRows / 8][4] = {};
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
    store_sums(tile, sums, warp);
  });
}

#endif

template <class Enc>
__global__ __launch_bounds__(kThreads, 1) void wide_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  auto& ring = *reinterpret_cast<Ring<Enc>*>(shared);
  if (threadIdx.x < Ring<Enc>::kSlots) {
    barrier_at(ring.filled[threadIdx.x]).init(1);
    barrier_at(ring.emptied[threadIdx.x]).init(kComputeWarps * kWarpSize);
  }
  __syncthreads();
  if (warp_id() < kComputeWarps) {
    grow_registers<232>();
    multiply_tiles(arguments, ring);
  } else {
    shrink_registers<40>();
    if (threadIdx.x == kThreads - kGroupThreads) fill_ring(arguments, ring);
  }
#endif
}

}  // namespace

bool has_wide_products() {
  bool result = false;
  check(cudaMemcpyFromSymbol(&result, compiled, sizeof result), "loading the kernels");
  return result;
}

void launch_wide(std::span<const Product> products, int rows, int multiprocessors, cudaStream_t stream) {
  Arguments arguments = {.products = {}, .rows = rows, .output_blocks = 0, .parts = products.front().parts()};
  for (int i = 0; const Product& product : products) {
    arguments.products[i++] = product;
    arguments.output_blocks += product.matrix.tiles / kComputeWarps;
  }
  const int tiles = ceil_div(rows, kWideRows) * arguments.output_blocks * arguments.parts;
  with_encoding(products.front().matrix.encoding, [&]<class Enc>(Enc) {
    allow_all_shared_memory(reinterpret_cast<const void*>(wide_kernel<Enc>));
    wide_kernel<Enc><<<std::min(tiles, multiprocessors), kThreads, sizeof(Ring<Enc>), stream>>>(arguments);
  });
  check(cudaGetLastError(), "launching a product");
}

}  // namespace trelliq::cuda
