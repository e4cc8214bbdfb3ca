// out[part] = (input @ weights) * row_scales for more than 32 rows, without warpgroup MMAs.
//
// A thread block computes 256 rows by 128 outputs, or 128 by 256. A warp has registers for only 64 by 64 of those, so
// the eight pool their decoding: each turns its share of the weights for the next run of 64 inputs into fp16 MMA
// operands in shared memory, while it multiplies this run's.
//
// Roofline: 2 * rows * inputs * outputs operations on fp16 tensor cores. Reading their operands from shared memory
// takes most of that time too, so it is done a step ahead.

#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/trellis.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = kBlock / kTile;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 64;
constexpr int kWarpTiles = 4;
constexpr int kRunSteps = 4;  // Of 16 inputs, which one MMA takes.
constexpr int kRowPieces = kWideRowBytes / 16;

/// Products of one encoding. Their tiles of outputs follow each other along the grid's y.
struct Arguments {
  Product products[kMaxProducts];
  const int* rows;
};

template <int kRows>
struct Run {
  static constexpr int kBlocks = pooled_tile(kRows).blocks;
  uint4 inputs[kRows][kRowPieces];
  uint4 operands[kRunSteps][kBlocks * kThreads];  // [step][tile][lane]
};

/// Where a thread block's results go, from its first row and output on.
struct Results {
  float* out;
  const float* scales;
  int stride;
  int rows;
  int tiles;
};

template <int kRows>
struct Memory {
  Run<kRows> runs[2];
  Results results;  // Registers have no room for it.
};

/// One warp's sums, and the operands of its next step.
template <int kRows>
class WarpSums {
  static constexpr int kAcross = kWarps * kWarpRows / kRows;

 public:
  const int first_row = warp_id() / kAcross * kWarpRows;
  const int first_tile = warp_id() % kAcross * kWarpTiles;

  __device__ __forceinline__ void start(const Run<kRows>& run) {
    load_weights(run, 0);
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) load_inputs(run, 0, i);
  }

  /// Multiplies for a step, and meanwhile loads the one after it from `run`.
  __device__ __forceinline__ void add(int step, const Run<kRows>& run) {
    const int next = (step + 1) % kRunSteps;
    load_weights(run, next);
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        mma(sums_[2 * i][tile], weights_[step % 2][tile], inputs_[i].x, inputs_[i].y);
        mma(sums_[2 * i + 1][tile], weights_[step % 2][tile], inputs_[i].z, inputs_[i].w);
      }
      load_inputs(run, next, i);
    }
  }

  __device__ __forceinline__ void store(const Results& results) const {
    const auto [first_out, scales, stride, rows, tiles] = results;
    if (first_tile >= tiles) return;
    float* out = first_out + first_tile * kTile + lane_id() / 4;
    const auto row_of = [&](int i) { return first_row + i / 2 * 8 + lane_id() % 4 * 2 + i % 2; };
    float own_scales[kWarpRows / 4];  // First, or each load would wait for the stores before it.
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) own_scales[i] = row_of(i) < rows ? scales[row_of(i)] : 0;
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) {
      if (row_of(i) >= rows) continue;
#pragma unroll
      for (int eight = 0; eight < 2 * kWarpTiles; ++eight) {
        out[row_of(i) * stride + 8 * eight] = sums_[i / 2][eight / 2][eight % 2 * 2 + i % 2] * own_scales[i];
      }
    }
  }

 private:
  __device__ __forceinline__ void load_weights(const Run<kRows>& run, int step) {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile)
      weights_[step % 2][tile] = run.operands[step][(first_tile + tile) * kWarpSize + lane_id()];
  }

  /// For rows 16i and on.
  __device__ __forceinline__ void load_inputs(const Run<kRows>& run, int step, int i) {
    const int lane = lane_id();
    inputs_[i] = load_matrices<false>(
        &run.inputs[first_row + 16 * i + lane / 16 * 8 + lane % 8][(2 * step + lane / 8 % 2) ^ lane % 8]);
  }

  uint4 weights_[2][kWarpTiles];
  uint4 inputs_[kWarpRows / 16];
  float sums_[kWarpRows / 8][kWarpTiles][4] = {};
};

/// One warp's share of the decoding: a tile of each block of outputs.
template <class Enc, int kRows>
class WarpDecoder {
  static constexpr int kBlocks = Run<kRows>::kBlocks;

 public:
  __device__ __forceinline__ WarpDecoder(const DeviceMatrix& matrix, int first_block, int blocks, int first_tile)
      : matrix_(matrix),
        from_(matrix.units + matrix.unit_offset(first_block, first_tile + warp_id())),
        // A matrix may end after the first block, which is then decoded twice.
        apart_(first_tile + kWarps < matrix.tiles ? kWarps * Enc::kUnitBytes : 0),
        left_(blocks) {}

  /// Starts loading the next block of inputs' weights. Beyond the last it repeats that.
  __device__ __forceinline__ void load() {
    constexpr int kBlocksAhead = 2;
    const int stride = matrix_.tiles * Enc::kUnitBytes;
    constexpr bool kHasRegisters = Enc::kHalfBits <= 12;
    const bool prefetches = kHasRegisters && left_ > kBlocksAhead && 128 * lane_id() < Enc::kUnitBytes;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      loaded_[i] = UnitWords<Enc>(from_ + i * apart_);
      if (prefetches) prefetch_to_l2(from_ + i * apart_ + kBlocksAhead * stride + 128 * lane_id());
    }
    if (--left_ > 0) from_ += stride;
  }

  /// Moves on to the weights that were loaded.
  __device__ __forceinline__ void take() {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) units_[i] = {loaded_[i], matrix_.scramble};
  }

  __device__ __forceinline__ void decode(int run, int step, Run<kRows>* runs) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      runs[run].operands[step][i * kThreads + threadIdx.x] = units_[i].operand(run, step);
  }

 private:
  const DeviceMatrix& matrix_;
  const std::byte* from_;
  int apart_;
  int left_;
  UnitWords<Enc> loaded_[kBlocks];
  TrellisUnit<Enc> units_[kBlocks];
};

/// The grid is (tiles of rows, tiles of outputs, parts).
template <class Enc, int kRows>
__global__ __launch_bounds__(kThreads, 1) void pooled_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& [runs, results] = *reinterpret_cast<Memory<kRows>*>(shared);
  constexpr int kTiles = Run<kRows>::kBlocks * kWarps;
  const Product* product = arguments.products;
  int first_tile = blockIdx.y * kTiles;
  while (first_tile >= product->matrix.tiles) first_tile -= round_up(product++->matrix.tiles, kTiles);
  const DeviceMatrix& matrix = product->matrix;
  const int first_row = blockIdx.x * kRows;
  const int rows = uniform(min(kRows, *arguments.rows - first_row));
  const int first_block = blockIdx.z * product->part_blocks;
  const int blocks = min(product->part_blocks, matrix.blocks - first_block);
  wait_for_earlier_kernels();
  if (rows <= 0) return;
  if (const int stride = matrix.tiles * kTile; threadIdx.x == 0) {
    float* part = product->out + blockIdx.z * product->part_stride;
    results = {part + static_cast<size_t>(first_row) * stride + first_tile * kTile, product->row_scales + first_row,
               stride, rows, matrix.tiles - first_tile};
  }

  // A run's inputs are fetched in two halves, a step apart: all at once, they would hold up the operands' loads. Rows
  // beyond the step's are left as they are, and their results aren't stored.
  const auto* inputs = reinterpret_cast<const uint4*>(product->wide_input(first_row, first_block, 0)) + threadIdx.x;
  const int own_pieces = rows * kRowPieces - threadIdx.x;
  const auto fetch_inputs = [&](Run<kRows>& to, int half, bool wanted = true) {
    constexpr int kHalfPieces = kRows * kRowPieces / 2;
#pragma unroll
    for (int done = half * kHalfPieces; done < (half + 1) * kHalfPieces; done += kThreads) {
      copy_async_if(wanted && done < own_pieces, to.inputs[0] + threadIdx.x + done, inputs + done);
    }
    if (half == 1) inputs += kWideRows * kRowPieces;
  };

  WarpDecoder<Enc, kRows> decoder(matrix, first_block, blocks, first_tile);
  WarpSums<kRows> sums;
  const bool multiplies = kRows == kWideRows || sums.first_row < rows;
  decoder.load();
  fetch_inputs(runs[0], 0);
  fetch_inputs(runs[0], 1);
  decoder.take();
#pragma unroll
  for (int step = 0; step < kRunSteps; ++step) decoder.decode(0, step, runs);
  wait_for_copies();
  __syncthreads();
  fetch_inputs(runs[1], 0);
  decoder.decode(1, 0, runs);
  sums.start(runs[0]);

  for (int block = 0; block < blocks; ++block) {
    decoder.load();  // In the round that takes them, or the compiler would leave no time between the two.
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      fetch_inputs(runs[1 - run], 1, run == 0 || block + 1 < blocks);
#pragma unroll
      for (int step = 0; step + 1 < kRunSteps; ++step) {
        decoder.decode(1 - run, step + 1, runs);
        if (multiplies) sums.add(step, runs[run]);
      }
      // The last step's operands are in registers, so the buffers can change roles before it.
      wait_for_copies();
      __syncthreads();
      if (multiplies) sums.add(kRunSteps - 1, runs[1 - run]);
      fetch_inputs(runs[run], 0, block + 1 < blocks);
      if (run == 0) decoder.take();
      decoder.decode(run, 0, runs);
    }
  }

  sums.store(results);
}

template <class Enc, int kRows>
void launch_tiles(const Arguments& arguments, dim3 grid, const Queue& queue) {
  static_assert(sizeof(Memory<kRows>) <= kSmallSharedBytes);
  launch_early(pooled_kernel<Enc, kRows>, {grid, kThreads, sizeof(Memory<kRows>)}, queue, arguments);
}

}  // namespace

void launch_pooled(std::span<const Product> products, RowCount rows, const Queue& queue) {
  Arguments arguments = {.products = {}, .rows = rows.on_device};
  const WideTile tile = pooled_tile(rows.most);
  dim3 grid(ceil_div(rows.most, tile.rows), 0, products.front().parts());
  for (int i = 0; const Product& product : products) {
    arguments.products[i++] = product;
    grid.y += ceil_div(product.matrix.tiles, tile.blocks * kWarps);
  }
  with_encoding(products.front().matrix.encoding, [&]<class Enc>(Enc) {
    if constexpr (Enc::kFamily != Family::kPlain) {
      (tile.rows == kWideRows ? launch_tiles<Enc, kWideRows> : launch_tiles<Enc, kWideRows / 2>)(arguments, grid,
                                                                                                 queue);
    }
  });
}

}  // namespace trelliq::cuda
