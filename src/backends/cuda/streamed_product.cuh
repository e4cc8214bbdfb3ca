#pragma once

// One thread block's Share of a product, for at most kStepRows rows: out[part] = had(feed * suh) @ weights.
//
// A trellis weight is never formed. Its codebook ends in a sum, of four bytes or of two halves, and the MMA does that
// sum along with the product's: the terms are its A operand, and each activation is repeated to face them. Warps add
// their results in fixed point, so a row's result depends neither on their order nor on the other rows.
//
// Roofline: inputs * outputs * bits / 8 bytes, read once. A weight takes about 2.7 instructions at 4 bits whatever
// the rows, which on an H100 is two thirds of the time that its bytes take.

#include "backends/cuda/feed.cuh"
#include "backends/cuda/grid_barrier.cuh"
#include "backends/cuda/trellis.cuh"
#include "backends/cuda/weight_ring.cuh"

namespace trelliq::cuda {

/// The largest 16-bit activation whose two bytes, both signed, still add up to it.
constexpr float kLargestActivation = 127 * 256 + 127;

struct ProductScratch {
  StagedBlock inputs[kStepWarps][kStepRows];
  int sums[kRoundTiles * kTile][kStepRows];
  float unit[kStepRows];  ///< The worth of 1 in `sums`.
};

/// One warp prepares a block of a product's input, which is value().
template <class Value>
__device__ __forceinline__ void stage_input(const DeviceMatrix& matrix, int block, const Value& value,
                                            StagedBlock& to) {
  const bool rotated = matrix.input_scales != nullptr;
  const uint2 scales = rotated ? load_halves(matrix.input_scales, block) : uint2{};
  float4 x = value();
  if (rotated) x = hadamard(x * unpack_halves(scales));
  const float largest = fmaxf(__uint_as_float(largest_size_bits(x)), 1e-30F);
  x = x * __fdividef(1, largest);
  const auto whole = [](float value) { return __float2int_rn(value * kLargestActivation); };
  const int4 q = {whole(x.x), whole(x.y), whole(x.z), whole(x.w)};
  uint32_t* words = to.words;
  if (matrix.encoding.family == Family::kMul1) {
    const auto low_bytes = [](int a, int b, int c, int d) {
      return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
    };
    const auto high = [](int value) { return (value + 128) >> 8; };
    words[lane_id()] = low_bytes(high(q.x), high(q.y), high(q.z), high(q.w));
    words[kWarpSize + lane_id()] = low_bytes(q.x, q.y, q.z, q.w);
  } else {
    reinterpret_cast<uint2*>(words)[lane_id()] = pack_halves(x);
  }
  const int sum = __reduce_add_sync(kAllLanes, q.x + q.y + q.z + q.w);
  const int sizes = __reduce_add_sync(kAllLanes, abs(q.x) + abs(q.y) + abs(q.z) + abs(q.w));
  const bool finite = __all_sync(kAllLanes, isfinite(x.x + x.y + x.z + x.w));
  if (lane_id() == 0) {
    // Integers have no NaN, so it travels in the scale.
    const float total_size = finite ? (sizes + kBlock) * (largest / kLargestActivation) : NAN;
    const int offset = __float2int_rn(sum * (exl3::kMul1Remainder / exl3::kMul1Scale)) - exl3::kMul1Centre * sum;
    reinterpret_cast<float4&>(to.largest) = {largest, total_size, __int_as_float(offset), 0};  // With the padding.
  }
}

/// One warp's activations as MMA operands, and where its results go. Row r is columns 2r and 2r + 1 of B, so lane
/// 4g + t supplies row g / 2 and receives row t.
struct WarpInput {
  const uint4* staged;  ///< The block of row g / 2.
  int offset;           ///< Of row t, as is the rest.
  float to_fixed;
  bool live;
  int* sums;  ///< Output g of the round's first tile.

  __device__ __forceinline__ void add(int tile, float lower, float upper) const {
    if (!live) return;
    atomicAdd(sums + tile * kTile * kStepRows, __float2int_rn(lower * to_fixed));
    atomicAdd(sums + (tile * kTile + 8) * kStepRows, __float2int_rn(upper * to_fixed));
  }
};

template <class Enc>
__device__ __forceinline__ void multiply_trellis(const WarpInput& input, TileRange tiles, exl3::Scramble scramble,
                                                 WeightRing& ring) {
  constexpr bool kMul1 = Enc::kFamily == Family::kMul1;
  const int t = lane_id() % 4;
  uint32_t x[2][kTile];
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    if constexpr (kMul1) {
      const uint4 bytes = input.staged[lane_id() / 4 % 2 * 8 + 4 * run + t];
#pragma unroll
      for (int i = 0; i < kTile; ++i) x[run][i] = pinned(__byte_perm(word_of(bytes, i / 4), 0, i % 4 * 0x1111));
    } else {
      const uint4 halves[2] = {input.staged[8 * run + 2 * t], input.staged[8 * run + 2 * t + 1]};
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
        x[run][i] = pinned(__byte_perm(word_of(halves[i / 8], i % 8 / 2), 0, i % 2 == 0 ? 0x1010 : 0x3232));
      }
    }
  }

  constexpr int kChunkUnits = chunk_bytes({Enc::kFamily, Enc::kHalfBits}) / Enc::kUnitBytes;
  const int end = tiles.first + tiles.count;
  for (int tile = tiles.first; tile < end; ring.release()) {
    const std::byte* from = ring.acquire();
#pragma unroll 1
    for (const int chunk_end = min(end, tile + kChunkUnits); tile < chunk_end; ++tile, from += Enc::kUnitBytes) {
      const TrellisUnit<Enc> unit(from, scramble);
      // Two chains of MMAs, so that neither waits for its own last result.
      std::conditional_t<kMul1, int, float> chains[2][4] = {};
      if constexpr (kMul1) chains[0][1] = chains[0][3] = input.offset;
#pragma unroll
      for (int run = 0; run < 2; ++run) {
#pragma unroll
        for (int i = 0; i < kTile; i += 2) {
          const uint4 a = {unit.terms(run, i, 0), unit.terms(run, i, 1), unit.terms(run, i + 1, 0),
                           unit.terms(run, i + 1, 1)};
          mma(chains[i / 2 % 2], a, x[run][i], x[run][i + 1]);
        }
      }
      using Sum = std::conditional_t<kMul1, uint32_t, float>;
      Sum c[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) c[i] = static_cast<Sum>(chains[0][i]) + static_cast<Sum>(chains[1][i]);
      if constexpr (kMul1) {
        // The steps may wrap, but the result fits: 510.3 * kLargestActivation * 128 is below 2^31.
        const auto join = [](uint32_t high, uint32_t low) {
          return __int2float_rn(static_cast<int>(256 * high + low));
        };
        input.add(tile, join(c[0], c[1]), join(c[2], c[3]));
      } else {
        input.add(tile, c[0], c[2]);
      }
    }
  }
}

__device__ __forceinline__ void multiply_plain(const WarpInput& input, TileRange tiles, WeightRing& ring) {
  const uint4* own = input.staged + 2 * (lane_id() % 4);
  const uint4 x[2][2] = {{own[0], own[1]}, {own[8], own[9]}};
  for (int tile = tiles.first; tile < tiles.first + tiles.count; ++tile) {
    float c[4] = {};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const PlainUnit half_unit(ring.acquire());
#pragma unroll
      for (int j = 0; j < 4; ++j) mma(c, half_unit.operand(0, j), word_of(x[run][0], j), word_of(x[run][1], j));
      ring.release();
    }
    input.add(tile, c[0], c[2]);
  }
}

/// The inputs must have been staged. `store(start)` takes the sums of the round that begins at that tile, and zeroes
/// them. Unless the weights are in the ring's list, it must have been given the first round's.
template <bool kListed, class Store>
__device__ __forceinline__ void multiply_share(const DeviceMatrix& matrix, float largest_weight, const Share& share,
                                               int rows, WeightRing ring, ProductScratch& scratch, const Store& store) {
  const int tiles = uniform(share.tiles);
  const int warp = warp_id();
  const int block = share.block_of(warp);
  for (int i = threadIdx.x; i < share.round_tiles(0) * kTile; i += kStepThreads) {
    reinterpret_cast<int4&>(scratch.sums[i]) = {};
  }
  __syncthreads();

  // No sum can exceed the largest weight times the sizes of the inputs, so that much is made 2^30.
  const int row = lane_id() % 4;
  float total_size = 0;
  for (int other = lane_id() / 4; other < share.blocks; other += 8) total_size += scratch.inputs[other][row].total_size;
  for (int distance = 4; distance < kWarpSize; distance *= 2)
    total_size += __shfl_xor_sync(kAllLanes, total_size, distance);
  const float bound = largest_weight * total_size;
  if (threadIdx.x < kStepRows) scratch.unit[row] = bound * 0x1p-30F;
  const Encoding encoding = {static_cast<Family>(uniform(static_cast<int>(matrix.encoding.family))),
                             uniform(matrix.encoding.half_bits)};
  const float worth = encoding.family == Family::kMul1 ? exl3::kMul1Scale / kLargestActivation : 1;
  const WarpInput input = {.staged = reinterpret_cast<const uint4*>(scratch.inputs[block][lane_id() / 8].words),
                           .offset = scratch.inputs[block][row].offset,
                           .to_fixed = __fdividef(scratch.inputs[block][row].largest, bound) * (worth * 0x1p30F),
                           .live = row < rows,
                           .sums = &scratch.sums[lane_id() / 4][row]};

  for (int start = 0; start < tiles; start += kRoundTiles) {
    if (start > 0) __syncthreads();
    ring.resume();
    const TileRange range = share.warp_tiles(start, warp);
    const TileRange own = {uniform(range.first), uniform(range.count)};
    with_encoding(encoding, [&]<class Enc>(Enc) {
      if constexpr (Enc::kFamily == Family::kPlain) {
        multiply_plain(input, own, ring);
      } else {
        multiply_trellis<Enc>(input, own, matrix.scramble, ring);
      }
    });
    if (!kListed && start + kRoundTiles < tiles) ring.refill(share.warp_span(matrix, start + kRoundTiles, warp));
    ring.pause();
    __syncthreads();
    store(start);
  }
}

/// For one row, each thread block prepares the inputs of its own share.
__device__ __forceinline__ void stage_own_inputs(const ProductStage& stage, const Share& share, const StepView& step,
                                                 int rows, ProductScratch& scratch) {
  const int warp = warp_id();
  if (rows == 0 || warp >= share.blocks) return;
  const int block = share.first_block + warp;
  const auto value = [&] { return evaluate<kManyParts>(stage.feed, step, 0, block, share.writes != 0); };
  stage_input(stage.products[share.product].matrix, block, value, scratch.inputs[warp][0]);
}

/// The whole grid prepares each block once. A row gets the same bits either way, as the kernel is compiled without
/// contraction.
__device__ __noinline__ void stage_shared_inputs(const ProductStage& stage, const Share& share, const StepView& step,
                                                 ProductScratch& scratch, GridBarrier& barrier) {
  const int rows = uniform(rows_of(stage.feed, step));
  const int per_product = rows * stage.feed.blocks;
  for (int item = warp_id() * gridDim.x + blockIdx.x; item < stage.count * per_product;
       item += kStepWarps * gridDim.x) {
    const int which = quick_div(item, per_product);
    const int block = quick_div(item - which * per_product, rows);
    const int row = item - which * per_product - block * rows;
    const Product& product = stage.products[which];
    const auto value = [&] { return evaluate<kManyParts>(stage.feed, step, row, block, which == 0); };
    stage_input(product.matrix, block, value, product.staged[block * kStepRows + row]);
  }
  barrier.arrive();
  barrier.wait();
  const auto* from =
      reinterpret_cast<const uint4*>(stage.products[share.product].staged + share.first_block * kStepRows);
  for (int i = threadIdx.x; i < share.blocks * sizeof scratch.inputs[0] / sizeof(uint4); i += kStepThreads) {
    const bool staged = i / (sizeof(StagedBlock) / sizeof(uint4)) % kStepRows < rows;
    copy_async(reinterpret_cast<uint4*>(scratch.inputs) + i, from + i, staged);
  }
  wait_for_copies();
}

__device__ __forceinline__ void store_round(const Product& product, const Share& share, int rows, int start,
                                            ProductScratch& scratch) {
  float* out = product.out + share.part * product.part_stride + (share.first_tile + start) * kTile;
  const int stride = product.matrix.tiles * kTile;
  for (int i = threadIdx.x; i < share.round_tiles(start) * kTile; i += kStepThreads) {
    for (int r = 0; r < rows; ++r) __stcg(out + r * stride + i, scratch.sums[i][r] * scratch.unit[r]);
    reinterpret_cast<int4&>(scratch.sums[i]) = {};
  }
}

__device__ __forceinline__ void run_share(const ProductStage& stage, const Share& share, const StepView& step,
                                          WeightRing ring, ProductScratch& scratch, GridBarrier& barrier) {
  const Product& product = stage.products[share.product];
  const float largest_weight = __ldg(product.matrix.largest);
  // For several rows, a grid barrier costs less than every thread block preparing them all.
  const int rows = uniform(rows_of(stage.feed, step));
  if (rows > 1) stage_shared_inputs(stage, share, step, scratch, barrier);
  if (uniform(share.tiles) == 0) return;
  if (rows <= 1) stage_own_inputs(stage, share, step, rows, scratch);
  multiply_share<true>(product.matrix, largest_weight, share, rows, ring, scratch,
                       [&](int start) { store_round(product, share, rows, start, scratch); });
}

}  // namespace trelliq::cuda
