// out[part] = (input @ weights) * row_scales for experts. Without warpgroup MMAs, also for plain weights and for steps
// of up to 32 rows.
//
// A thread block computes kRows rows by 128 outputs. Each of its four warps decodes two tiles of outputs into fp16 MMA
// operands, once, and uses them for all the rows. A small tile skips the rows that it lacks. For experts, the
// rows are an ExpertTile's, wherever they lie.
//
// Roofline: 2 * rows * inputs * outputs operations on fp16 tensor cores; under about 50 rows, reading and decoding the
// weights, at 4.3 instructions each.

#include <algorithm>
#include <bit>

#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/trellis.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockTiles = kBlock / kTile;
constexpr int kWarpTiles = kBlockTiles / kWarps;
constexpr int kRowVectors = kBlock / 8;

/// Products of one encoding. Their blocks of outputs follow each other along the grid's y.
struct Arguments {
  Product products[kMaxProducts];
  const int* rows;
  ExpertStage experts;  // If it has matrices, in their place.
};

/// One thread block's work.
struct Job {
  const std::byte* units;  // Its first.
  int64_t block_bytes;
  exl3::Scramble scramble;
  int blocks = 0;      // 0 if there is none.
  const uint4* input;  // In row 0, as are the next two.
  const float* row_scales;
  float* out;
  int input_stride;
  int out_stride;
  int row;  // This thread's of the tile, or -1.
};

__device__ __forceinline__ Job product_job(const Arguments& arguments, int tile_rows) {
  const Product* product = arguments.products;
  int first_tile = blockIdx.y * kBlockTiles;
  while (first_tile >= product->matrix.tiles) first_tile -= product++->matrix.tiles;
  const DeviceMatrix& matrix = product->matrix;
  const int rows = *arguments.rows;
  const int first_row = blockIdx.x * tile_rows;
  const int first_block = blockIdx.z * product->part_blocks;
  return {.units = matrix.units + matrix.unit_offset(first_block, first_tile),
          .block_bytes = matrix.unit_offset(1, 0),
          .scramble = matrix.scramble,
          .blocks = first_row < rows ? min(product->part_blocks, matrix.blocks - first_block) : 0,
          .input = reinterpret_cast<const uint4*>(product->input) + first_block * kRowVectors,
          .row_scales = product->row_scales,
          .out = product->out + blockIdx.z * product->part_stride + first_tile * kTile,
          .input_stride = matrix.blocks * kRowVectors,
          .out_stride = matrix.tiles * kTile,
          .row = first_row + threadIdx.x < rows ? static_cast<int>(first_row + threadIdx.x) : -1};
}

/// The grid is (blocks of outputs, matrices, tiles). Experts of other encodings are left to other launches.
__device__ __forceinline__ Job expert_job(const ExpertStage& stage, Encoding encoding) {
  if (blockIdx.z >= *stage.tile_count) return {};
  const ExpertTile tile = stage.tiles[blockIdx.z];
  const DeviceMatrix& matrix = stage.matrices[tile.expert * kExpertMatrices + stage.first_matrix() + blockIdx.y];
  const int first_tile = blockIdx.x * kBlockTiles;
  const bool own = matrix.encoding.family == encoding.family && matrix.encoding.half_bits == encoding.half_bits;
  const int use = threadIdx.x < tile.count ? stage.order[tile.first + threadIdx.x] : -1;
  return {.units = matrix.units + matrix.unit_offset(0, first_tile),
          .block_bytes = matrix.unit_offset(1, 0),
          .scramble = matrix.scramble,
          .blocks = own && first_tile < matrix.tiles ? matrix.blocks : 0,
          .input = reinterpret_cast<const uint4*>(stage.input),
          .row_scales = stage.row_scales,
          .out = stage.products + first_tile * kTile,
          .input_stride = stage.input_blocks() * kRowVectors,
          .out_stride = stage.output_blocks() * kBlock,
          .row = use < 0 ? -1 : static_cast<int>(use * gridDim.y + blockIdx.y)};
}

template <class Enc, int kRows>
struct Buffer {
  uint4 units[kBlockTiles * Enc::kUnitBytes / 16];
  uint4 inputs[kRows][kRowVectors];

  /// Odd rows swap neighbouring vectors, which puts the reads of two rows in different banks.
  __device__ __forceinline__ uint4& input(int row, int vector) { return inputs[row][vector ^ (row % 2)]; }

  __device__ __forceinline__ void fill(const Job& job, const int* rows, int eights, int block) {
    const auto* weights = reinterpret_cast<const uint4*>(job.units + block * job.block_bytes);
    for (int i = threadIdx.x; i < kBlockTiles * Enc::kUnitBytes / 16; i += kThreads) copy_async(units + i, weights + i);
    const uint4* x = job.input + block * kRowVectors + threadIdx.x % kRowVectors;
    int own[kRows * kRowVectors / kThreads];  // Read first: the compiler won't move a read past a copy.
    const auto place = [](int i) { return (i * kThreads + threadIdx.x) / kRowVectors; };
#pragma unroll
    for (int i = 0; i < kRows * kRowVectors / kThreads; ++i) own[i] = rows[place(i)];
#pragma unroll
    for (int i = 0; i < kRows * kRowVectors / kThreads; ++i) {
      if (i * kThreads / kRowVectors >= 8 * eights) break;
      copy_async(&input(place(i), threadIdx.x % kRowVectors), x + max(own[i], 0) * job.input_stride, own[i] >= 0);
    }
  }
};

template <class Enc, int kRows>
struct SharedMemory {
  /// Small tiles are done too soon to hide a copy behind one of them.
  static constexpr int kBuffers = sizeof(Buffer<Enc, kRows>) <= 16384 ? 3 : 2;
  Buffer<Enc, kRows> buffers[kBuffers];
  int rows[kRows];
};

/// A consumer card has shared memory for three of the small tiles. Left to itself (0), the compiler spills to fit five.
template <int kRows>
constexpr int kLeastBlocks = !kOnHopper && kRows == 32 ? 3 : 0;

template <class Enc, int kRows>
__global__ __launch_bounds__(kThreads,
                             kLeastBlocks<kRows>) void product_kernel(const __grid_constant__ Arguments arguments) {
  static_assert(kRows <= kThreads);
  extern __shared__ __align__(128) std::byte shared[];
  auto& [buffers, rows] = *reinterpret_cast<SharedMemory<Enc, kRows>*>(shared);
  constexpr int kBuffers = SharedMemory<Enc, kRows>::kBuffers;
  wait_for_earlier_kernels();
  const Job job = arguments.experts.matrices != nullptr ? expert_job(arguments.experts, {Enc::kFamily, Enc::kHalfBits})
                                                        : product_job(arguments, kRows);
  if (job.blocks <= 0) return;
  if (threadIdx.x < kRows) rows[threadIdx.x] = job.row;
  const int present = __syncthreads_count(threadIdx.x < kRows && job.row >= 0);
  // In a large tile the branches would cost more than they save.
  const int eights = kRows == 32 ? uniform(ceil_div(present, 8)) : kRows / 8;
  const int warp = warp_id();
  const int g = lane_id() / 4;
  const int t = lane_id() % 4;

  float sums[kRows / 8][kWarpTiles][4] = {};
  const auto fetch = [&](int block) {
    if (block < job.blocks) buffers[block % kBuffers].fill(job, rows, eights, block);
    close_copy_batch();
  };
  for (int block = 0; block < kBuffers - 1; ++block) fetch(block);
  for (int block = 0; block < job.blocks; ++block) {
    wait_for_copy_batches<kBuffers - 2>();
    __syncthreads();
    fetch(block + kBuffers - 1);
    auto& buffer = buffers[block % kBuffers];
    const std::byte* own = reinterpret_cast<const std::byte*>(buffer.units) + warp * kWarpTiles * Enc::kUnitBytes;
    const Unit<Enc> units[kWarpTiles] = {{own, job.scramble}, {own + Enc::kUnitBytes, job.scramble}};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint4 a[4][kWarpTiles];
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i) a[i % 4][i / 4] = units[i / 4].operand(run, i % 4);
#pragma unroll
      for (int eight = 0; eight < kRows / 8; ++eight) {
        if (eight > 0 && eight == eights) break;
        const uint4 early = buffer.input(8 * eight + g, 8 * run + 2 * t);
        const uint4 late = buffer.input(8 * eight + g, 8 * run + 2 * t + 1);
#pragma unroll
        for (int i = 0; i < 4 * kWarpTiles; ++i) {
          const int j = i / kWarpTiles;
          mma(sums[eight][i % kWarpTiles], a[j][i % kWarpTiles], word_of(early, j), word_of(late, j));
        }
      }
    }
  }

  float scales[kRows / 4];  // First, or each load would wait for the stores before it.
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    const int row = rows[i / 2 * 8 + 2 * t + i % 2];
    scales[i] = row >= 0 ? job.row_scales[row] : 0;
  }
  float* out = job.out + warp * kWarpTiles * kTile + g;
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    const int row = rows[i / 2 * 8 + 2 * t + i % 2];
    if (row < 0) continue;
    const float scale = scales[i];
    float* to = out + static_cast<size_t>(row) * job.out_stride;
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      to[tile * kTile] = sums[i / 2][tile][i % 2] * scale;
      to[tile * kTile + 8] = sums[i / 2][tile][2 + i % 2] * scale;
    }
  }
}

template <class Enc, int kRows>
void launch_kernel(const Arguments& arguments, dim3 grid, const Queue& queue) {
  constexpr int kSharedBytes = sizeof(SharedMemory<Enc, kRows>);
  static_assert(kSharedBytes <= kSmallSharedBytes);
  launch_early(product_kernel<Enc, kRows>, {grid, kThreads, kSharedBytes}, queue, arguments);
}

/// With tiles of product_tile_rows(encoding, rows).
void launch_products(const Arguments& arguments, Encoding encoding, int rows, dim3 grid, const Queue& queue) {
  with_encoding(encoding, [&]<class Enc>(Enc) {
    constexpr int kFew = product_tile_rows({Enc::kFamily, Enc::kHalfBits}, 1);
    constexpr int kMany = product_tile_rows({Enc::kFamily, Enc::kHalfBits}, kFew + 1);
    (rows <= kFew ? launch_kernel<Enc, kFew> : launch_kernel<Enc, kMany>)(arguments, grid, queue);
  });
}

void launch_tiled(std::span<const Product> products, RowCount rows, const Queue& queue) {
  Arguments arguments = {};
  arguments.rows = rows.on_device;
  int tiles = 0;
  for (int i = 0; const Product& product : products) {
    arguments.products[i++] = product;
    tiles += product.matrix.tiles;
  }
  const Encoding encoding = products.front().matrix.encoding;
  const dim3 grid(ceil_div(rows.most, product_tile_rows(encoding, rows.most)), tiles / kBlockTiles,
                  products.front().parts());
  launch_products(arguments, encoding, rows.most, grid, queue);
}

}  // namespace

void launch_expert_products(const ExpertStage& stage, int tiles, const Queue& queue) {
  Arguments arguments = {};
  arguments.experts = stage;
  const dim3 grid(stage.output_blocks(), stage.matrices_in_stage(), tiles);
  for (std::uint64_t left = stage.encodings; left != 0; left &= left - 1) {
    launch_products(arguments, Encoding::from_bit(std::countr_zero(left)), stage.tile_rows, grid, queue);
  }
}

void multiply(std::span<const Product> products, RowCount rows, const Queue& queue) {
  for (std::span rest = products; !rest.empty();) {
    const auto differs = [&](const Product& other) { return other.matrix.encoding != rest.front().matrix.encoding; };
    const std::span alike(rest.begin(), std::find_if(rest.begin(), rest.end(), differs));
    rest = rest.subspan(alike.size());
    if (queue.gpu.warpgroups) {
      launch_wide(alike, rows, /*joins=*/alike.data() != products.data(), queue);
    } else if (alike.front().wide) {
      launch_pooled(alike, rows, queue);
    } else {
      launch_tiled(alike, rows, queue);
    }
  }
}

void launch(const ProductStage& stage, const TiledLaunch& on) {
  const StepCounts* counts = on.step.counts;
  const RowCount rows = {on.rows_of(stage.feed), stage.feed.selected ? &counts->outputs : &counts->rows};
  if (rows.most == 0) return;
  prepare_inputs(stage, on);
  multiply(std::span(stage.products, stage.count), rows, on);
}

}  // namespace trelliq::cuda
