// out[part] = (input @ weights) * row_scales, for more rows than the step kernel takes.
//
// A thread block computes kRows rows by 128 outputs. Each of its four warps decodes two tiles of outputs into fp16 MMA
// operands, once, and uses them for all the rows. The next block of inputs is copied in meanwhile.
//
// Roofline: 2 * rows * inputs * outputs operations on fp16 tensor cores; under about 50 rows, reading and decoding the
// weights, at 4.3 instructions each.

#include "backends/cuda/feed.cuh"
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
};

template <class Enc, int kRows>
struct Buffer {
  uint4 units[kBlockTiles * Enc::kUnitBytes / 16];
  uint4 inputs[kRows][kRowVectors];

  /// Odd rows swap neighbouring vectors, which puts the reads of two rows in different banks.
  __device__ __forceinline__ uint4& input(int row, int vector) { return inputs[row][vector ^ (row % 2)]; }

  __device__ __forceinline__ void fill(const Product& product, int first_row, int rows, int first_tile, int block) {
    const auto* weights =
        reinterpret_cast<const uint4*>(product.matrix.units + product.matrix.unit_offset(block, first_tile));
    for (int i = threadIdx.x; i < kBlockTiles * Enc::kUnitBytes / 16; i += kThreads) copy_async(units + i, weights + i);
    const auto* x = reinterpret_cast<const uint4*>(product.input) + block * kRowVectors + threadIdx.x % kRowVectors;
#pragma unroll
    for (int step = 0; step < kRows; step += kThreads / kRowVectors) {
      const int row = step + threadIdx.x / kRowVectors;
      const bool valid = first_row + row < rows;
      copy_async(&input(row, threadIdx.x % kRowVectors),
                 x + (valid ? first_row + row : 0) * product.matrix.blocks * kRowVectors, valid);
    }
  }
};

template <class Enc, int kRows>
__global__ __launch_bounds__(kThreads) void product_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  auto* buffers = reinterpret_cast<Buffer<Enc, kRows>*>(shared);
  int which = 0;
  int first_tile = blockIdx.y * kBlockTiles;
  while (first_tile >= arguments.products[which].matrix.tiles) first_tile -= arguments.products[which++].matrix.tiles;
  const Product& product = arguments.products[which];
  const int rows = *arguments.rows;
  const int first_row = blockIdx.x * kRows;
  const int first_block = blockIdx.z * product.part_blocks;
  const int blocks = min(product.part_blocks, product.matrix.blocks - first_block);
  if (first_row >= rows || blocks <= 0) return;
  const int warp = warp_id();
  const int g = lane_id() / 4;
  const int t = lane_id() % 4;

  float sums[kRows / 8][kWarpTiles][4] = {};
  buffers[0].fill(product, first_row, rows, first_tile, first_block);
  for (int block = 0; block < blocks; ++block) {
    wait_for_copies();
    __syncthreads();
    if (block + 1 < blocks)
      buffers[(block + 1) % 2].fill(product, first_row, rows, first_tile, first_block + block + 1);
    auto& buffer = buffers[block % 2];
    const std::byte* own = reinterpret_cast<const std::byte*>(buffer.units) + warp * kWarpTiles * Enc::kUnitBytes;
    const Unit<Enc> units[kWarpTiles] = {{own, product.matrix.scramble},
                                         {own + Enc::kUnitBytes, product.matrix.scramble}};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint4 a[4][kWarpTiles];
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i) a[i % 4][i / 4] = units[i / 4].operand(run, i % 4);
#pragma unroll
      for (int eight = 0; eight < kRows / 8; ++eight) {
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

  float* out = product.out + blockIdx.z * product.part_stride + (first_tile + warp * kWarpTiles) * kTile + g;
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    const int row = first_row + i / 2 * 8 + 2 * t + i % 2;
    if (row >= rows) continue;
    const float scale = product.row_scales[row];
    float* to = out + static_cast<size_t>(row) * product.matrix.tiles * kTile;
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      to[tile * kTile] = sums[i / 2][tile][i % 2] * scale;
      to[tile * kTile + 8] = sums[i / 2][tile][2 + i % 2] * scale;
    }
  }
}

template <class Enc, int kRows>
void launch_products(const Arguments& arguments, int rows, int tiles, int parts, cudaStream_t stream) {
  constexpr int kSharedBytes = 2 * sizeof(Buffer<Enc, kRows>);
  static_assert(kSharedBytes <= kSmallSharedBytes);
  allow_all_shared_memory(reinterpret_cast<const void*>(product_kernel<Enc, kRows>));
  const dim3 grid(ceil_div(rows, kRows), tiles / kBlockTiles, parts);
  product_kernel<Enc, kRows><<<grid, kThreads, kSharedBytes, stream>>>(arguments);
  check(cudaGetLastError(), "launching a product");
}

void launch_tiled(std::span<const Product> products, const Feed& feed, const TiledLaunch& on) {
  Arguments arguments = {.products = {}, .rows = feed.selected ? &on.step.counts->outputs : &on.step.counts->rows};
  int tiles = 0;
  for (int i = 0; const Product& product : products) {
    arguments.products[i++] = product;
    tiles += product.matrix.tiles;
  }
  const int rows = on.rows_of(feed);
  with_encoding(products.front().matrix.encoding, [&]<class Enc>(Enc) {
    constexpr int kFew = product_tile_rows({Enc::kFamily, Enc::kHalfBits}, 1);
    constexpr int kMany = product_tile_rows({Enc::kFamily, Enc::kHalfBits}, kFew + 1);
    (rows <= kFew ? launch_products<Enc, kFew> : launch_products<Enc, kMany>)(arguments, rows, tiles,
                                                                              products.front().parts(), on.stream);
  });
}

}  // namespace

void launch(const ProductStage& stage, const TiledLaunch& on) {
  const int rows = on.rows_of(stage.feed);
  if (rows == 0) return;
  prepare_inputs(stage, on);
  for (std::span rest(stage.products, stage.count); !rest.empty();) {
    const auto differs = [&](const Product& other) { return other.matrix.encoding != rest.front().matrix.encoding; };
    const std::span alike(rest.begin(), std::find_if(rest.begin(), rest.end(), differs));
    rest = rest.subspan(alike.size());
    if (alike.front().wide) {
      launch_wide(alike, rows, on);
    } else {
      launch_tiled(alike, stage.feed, on);
    }
  }
}

}  // namespace trelliq::cuda
