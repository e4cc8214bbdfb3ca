// Attention among a picture's patches. One kernel finishes and rotates q, k and v into fp16 operands; another takes 16
// queries a warp past the keys, 64 at a time. On Hopper, attention over the whole picture has four warpgroups share a
// ring of keys and values. They take turns at the tensor cores; left alone, they would all be at the softmax at once.
//
// Roofline: 4 * padded head_dim operations for each head, query and key, on fp16 tensor cores. At 80 channels the
// exponentials take four fifths of that time, on units of their own.

#include "backends/cuda/query_rows.cuh"
#include "backends/cuda/row_blocks.cuh"
#include "backends/cuda/tower_stages.hpp"
#include "backends/cuda/warpgroup.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kMatrixHalves = 8 * 8;
enum Operand : int { kQueries, kKeys, kValues };

/// One head of q, k or v.
template <int kDim>
struct Head {
  static constexpr int kTileHalves = kPatchTile * kDim;
  uint16_t* first;

  __device__ __forceinline__ Head(const PatchAttentionStage& stage, int patches, int operand, int head)
      : first(stage.operands +
              static_cast<size_t>(operand * stage.heads + head) * round_up(patches, kPatchTile) * kDim) {}

  static __device__ __forceinline__ int offset(int patch, int channel) {
    return patch / 8 * 8 * kDim + channel / 8 * kMatrixHalves + patch % 8 * 8;
  }
  /// The words of the matrix that starts there. Word `lane` is that lane's in an MMA operand.
  __device__ __forceinline__ uint32_t* matrix(int patch, int channel) const {
    return reinterpret_cast<uint32_t*>(first + offset(patch, channel));
  }
  __device__ __forceinline__ const uint16_t* tile(int index) const { return first + index * kTileHalves; }
};

constexpr int kChunkChannels = 640;

TRELLIQ_HOST_DEVICE constexpr int chunk_heads(int head_dim) { return kChunkChannels / head_dim; }

/// The grid is (padded patches / 8, chunks of heads, q k v). A warp reads each patch, and writes whole matrices.
template <int kDim>
__global__ __launch_bounds__(8 * kWarpSize) void operands_kernel(const __grid_constant__ PatchAttentionStage stage,
                                                                 int patches) {
  __shared__ __align__(16) float rows[8][kChunkChannels + 8];  // The padding spreads a matrix over the banks.
  const int first_patch = 8 * blockIdx.x;
  const int first_head = blockIdx.y * chunk_heads(stage.head_dim);
  const int heads = min(chunk_heads(stage.head_dim), stage.heads - first_head);
  const PatchAttentionStage::Input& input = stage.inputs[blockIdx.z];
  const int first = input.offset + first_head * stage.head_dim;
  const int width = heads * stage.head_dim;
  const int warp = warp_id();
  if (first_patch + warp < patches) {
    constexpr int kMostBlocks = kChunkChannels / kBlock + 1;
    const int end_block = ceil_div(first + width, kBlock);
    const RowBlocks<kMostBlocks> blocks(input.source, first_patch + warp, first / kBlock, 1, end_block);
#pragma unroll
    for (int i = 0; i < kMostBlocks; ++i) {
      const int block = first / kBlock + i;
      if (block >= end_block) break;
      const float4 value = blocks.finish(i, block);
      const int channel = block * kBlock + 4 * lane_id() - first;
      if (channel >= 0 && channel < width) reinterpret_cast<float4&>(rows[warp][channel]) = value;
    }
  }
  __syncthreads();

  const int patch = first_patch + lane_id() / 4;
  const int pairs = blockIdx.z == kValues ? 0 : stage.pairs;
  const auto* rotations =
      reinterpret_cast<const float2*>(stage.rotations + static_cast<size_t>(patch) * stage.rotation_stride);
  for (int eight = 8 * warp; eight < kDim; eight += 8 * 8) {
    // Every head's channel is made alike: of itself and its partner in the pair.
    const int channel = eight + 2 * (lane_id() % 4);
    const bool present = patch < patches && channel < stage.head_dim;
    float2 rotation[2] = {{1, 0}, {1, 0}};
    int partner[2] = {channel, channel + 1};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!present || channel + i >= 2 * pairs) continue;
      const int apart = stage.by_halves ? pairs / 2 : pairs;
      const int earlier_pairs = channel + i < 2 * apart ? 0 : apart;
      const bool leads = channel + i - 2 * earlier_pairs < apart;
      partner[i] += leads ? apart : -apart;
      rotation[i] = __ldg(rotations + min(channel + i, partner[i]) - earlier_pairs);
      if (leads) rotation[i].y = -rotation[i].y;
    }
    for (int head = 0; head < heads; ++head) {
      const float* x = &rows[lane_id() / 4][head * stage.head_dim];
      const auto rotated = [&](int i) { return x[channel + i] * rotation[i].x + x[partner[i]] * rotation[i].y; };
      Head<kDim>(stage, patches, blockIdx.z, first_head + head).matrix(first_patch, eight)[lane_id()] =
          present ? pack_halves(rotated(0), rotated(1)) : 0;
    }
  }
}

/// Stores one warp's results, but for those of queries beyond the picture.
template <int kDim>
__device__ __forceinline__ void store_results(const QueryRows<kDim, kPatchTile>& rows, const PatchAttentionStage& stage,
                                              int patches, int head, int first_query) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int patch = first_query + 8 * side + lane_id() / 4;
    float* row = stage.out + static_cast<size_t>(patch) * stage.out_stride;
    rows.store(side, patch < patches ? row + head * stage.head_dim : nullptr, stage.head_dim);
    const int padding = head == 0 && patch < patches ? stage.heads * stage.head_dim : stage.out_stride;
    for (int channel = padding + lane_id() % 4; channel < stage.out_stride; channel += 4) row[channel] = 0;
  }
}

constexpr int kTileThreads = kPatchTile / 16 * kWarpSize;

/// The grid is (tiles of queries, heads).
template <int kDim>
__global__ __launch_bounds__(kTileThreads) void patch_tile_kernel(const __grid_constant__ PatchAttentionStage stage,
                                                                  const __grid_constant__ PictureView picture) {
  using Layout = Head<kDim>;
  __shared__ __align__(128) uint16_t keys[Layout::kTileHalves];
  __shared__ __align__(128) uint16_t values[Layout::kTileHalves];
  const int patches = picture.counts.patches;
  const int head = blockIdx.y;
  const int first_query = blockIdx.x * kPatchTile + warp_id() * 16;
  const auto window_of = [&](int patch) {
    return stage.windowed ? picture.patches[min(patch, patches - 1)] : Patch{.window_end = patches};
  };
  const Patch windows[2] = {window_of(first_query + lane_id() / 4), window_of(first_query + 8 + lane_id() / 4)};
  const int first_tile = window_of(blockIdx.x * kPatchTile).window_first / kPatchTile;
  const int end_tile = ceil_div(window_of((blockIdx.x + 1) * kPatchTile - 1).window_end, kPatchTile);

  const auto fetch = [&](uint16_t* to, int operand, int tile) {
    const uint16_t* from = Layout(stage, patches, operand, head).tile(tile);
#pragma unroll
    for (int at = 0; at < Layout::kTileHalves; at += 8 * kTileThreads)
      copy_async(to + at + 8 * threadIdx.x, from + at + 8 * threadIdx.x);
  };

  fetch(keys, kKeys, first_tile);
  QueryRows<kDim, kPatchTile> sets[1];
  auto& rows = sets[0];
#pragma unroll
  for (int channel = 0; channel < kDim; channel += 16) {
    const auto word = [&](int down, int across) {
      return Layout(stage, patches, kQueries, head).matrix(first_query + down, channel + across)[lane_id()];
    };
    rows.queries[channel / 16] = {word(0, 0), word(8, 0), word(0, 8), word(8, 8)};
  }
  for (int tile = first_tile; tile < end_tile; ++tile) {
    wait_for_copies();
    __syncthreads();
    fetch(values, kValues, tile);
    score_keys(sets, [&](int key, int channel) { return keys + Layout::offset(key, channel); });
    wait_for_copies();
    __syncthreads();
    if (tile + 1 < end_tile) fetch(keys, kKeys, tile + 1);
    const int start = tile * kPatchTile;
    if (stage.windowed || tile + 1 == end_tile) {
#pragma unroll
      for (int side = 0; side < 2; ++side)
        rows.mask(side, windows[side].window_first - start, windows[side].window_end - 1 - start);
    }
    weigh_scores(sets, stage.scale * kLog2E);
    mix_values(sets, [&](int key, int channel) { return values + Layout::offset(key, channel); });
  }
  store_results(rows, stage, patches, head, first_query);
}

constexpr int kGroups = 4;
constexpr int kWideThreads = kGroups * kGroupThreads;
/// More would not leave 16 warps the registers that they need.
constexpr int kMostWideDim = 80;

/// A thread block's shared memory: a tile of queries for each warpgroup, and a ring of keys and values.
template <int kDim>
struct TileRing {
  static constexpr int kSlots = 8;
  /// Tiles are fetched this far ahead. The other slots let the warpgroups drift apart.
  static constexpr int kAhead = 5;
  static_assert(kAhead < kSlots);
  using Tile = uint16_t[Head<kDim>::kTileHalves];

  // Registers would hold them too, but CUDA 13.0's assembler gives those of a loop-invariant A operand away.
  Tile queries[kGroups];
  Tile keys[kSlots];
  Tile values[kSlots];
  uint64_t queries_filled;
  uint64_t filled[kSlots];
  uint64_t emptied[kSlots];

  static __device__ __forceinline__ int slot_of(unsigned tile) { return tile % kSlots; }
  static __device__ __forceinline__ int parity_of(unsigned tile) { return tile / kSlots % 2; }

  __device__ __forceinline__ void fetch(const PatchAttentionStage& stage, int patches, int head, int tile) {
    const int slot = slot_of(tile);
    barrier_at(emptied[slot]).wait(parity_of(tile) ^ 1);
    const CopyBarrier barrier = barrier_at(filled[slot]);
    barrier.expect(2 * sizeof(Tile));
    barrier.copy_expected(keys[slot], Head<kDim>(stage, patches, kKeys, head).tile(tile), sizeof(Tile));
    barrier.copy_expected(values[slot], Head<kDim>(stage, patches, kValues, head).tile(tile), sizeof(Tile));
  }

  __device__ __forceinline__ void wait_for(int tile) const {
    barrier_at(filled[slot_of(tile)]).wait(parity_of(tile));
    __syncwarp();
  }

  /// The whole thread block does this. Warpgroups beyond the picture get its last tile.
  __device__ __forceinline__ void start(const PatchAttentionStage& stage, int patches, int head, int first_tile) {
    const CopyBarrier barrier = barrier_at(queries_filled);
    if (threadIdx.x < kSlots) {
      barrier_at(filled[threadIdx.x]).init(1);
      barrier_at(emptied[threadIdx.x]).init(kWideThreads / kWarpSize);
    }
    if (threadIdx.x == kWarpSize) barrier.init(1);
    __syncthreads();
    if (threadIdx.x != 0) return;
    const int tiles = ceil_div(patches, kPatchTile);
    barrier.expect(sizeof queries);
    for (int group = 0; group < kGroups; ++group) {
      const uint16_t* from = Head<kDim>(stage, patches, kQueries, head).tile(min(first_tile + group, tiles - 1));
      barrier.copy_expected(queries[group], from, sizeof(Tile));
    }
    for (int tile = 0; tile < min(kAhead, tiles); ++tile) fetch(stage, patches, head, tile);
  }
};

/// One warpgroup's tile of queries, on its way through the ring.
template <int kDim>
struct WideQueries : QueryRows<kDim, kPatchTile> {
  using Ring = TileRing<kDim>;
  static constexpr int kMatrixBytes = kMatrixHalves * sizeof(uint16_t);
  static constexpr int kEightPatchesBytes = kDim / 8 * kMatrixBytes;

  uint4 operands[kPatchTile / 16];  // The latest tile's weights.
  float decays[2];

  __device__ __forceinline__ void start_scores(const Ring& ring, int group, int tile) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const auto channels = [&](const uint16_t* from) {
        return tiled_operand(shared_address(from) + 2 * i * kMatrixBytes, kMatrixBytes, kEightPatchesBytes);
      };
      start_mma(this->scores, channels(ring.queries[group]), channels(ring.keys[Ring::slot_of(tile)]), i > 0);
    }
    close_mma_batch();
  }

  __device__ __forceinline__ void start_mixing(const Ring& ring, int tile) {
#pragma unroll
    for (int i = 0; i < kPatchTile / 16; ++i) {
      const uint32_t values = shared_address(ring.values[Ring::slot_of(tile)]) + 2 * i * kEightPatchesBytes;
      start_mma<true>(this->out, operands[i], tiled_operand(values, kEightPatchesBytes, kMatrixBytes));
    }
    close_mma_batch();
  }

  /// Once the scores are there. `keys` are left, from the tile's first on.
  __device__ __forceinline__ void weigh_scores(int keys, float scale) {
    pin_sums(this->scores);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (keys < kPatchTile) this->mask(side, 0, keys - 1);
      decays[side] = this->weigh(side, scale * kLog2E);
    }
    pin_sums(this->scores);
  }

  /// Once the tile before has been mixed in.
  __device__ __forceinline__ void prepare_mixing() {
    pin_sums(this->out);
#pragma unroll
    for (int side = 0; side < 2; ++side) this->rescale(side, decays[side]);
#pragma unroll
    for (int i = 0; i < kPatchTile / 16; ++i) operands[i] = pinned(this->weights(16 * i));
    pin_sums(this->out);
  }
};

/// The grid is (tiles of queries / kGroups, heads).
template <int kDim>
__global__ __launch_bounds__(kWideThreads,
                             1) void wide_attention_kernel(const __grid_constant__ PatchAttentionStage stage,
                                                           int patches) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Ring = TileRing<kDim>;
  extern __shared__ __align__(128) std::byte shared[];
  auto& ring = *reinterpret_cast<Ring*>(shared);
  const int head = blockIdx.y;
  const int warp = warp_id();
  const int group = warp / 4;
  const int tiles = ceil_div(patches, kPatchTile);
  ring.start(stage, patches, head, blockIdx.x * kGroups);
  barrier_at(ring.queries_filled).wait(0);

  WideQueries<kDim> rows;
  ring.wait_for(0);
  open_mma_batch();
  rows.start_scores(ring, group, 0);
  wait_for_mma_batches<0>();
  rows.weigh_scores(patches, stage.scale);
  rows.prepare_mixing();
  for (int tile = 1; tile < tiles; ++tile) {
    if (threadIdx.x == 0 && tile + Ring::kAhead <= tiles) ring.fetch(stage, patches, head, tile + Ring::kAhead - 1);
    ring.wait_for(tile);
    if (tile > 1 || group > 0) wait_for_turn(group);
    open_mma_batch();
    rows.start_scores(ring, group, tile);
    rows.start_mixing(ring, tile - 1);
    wait_for_mma_batches<1>();
    if (tile + 1 < tiles || group + 1 < kGroups) give_turn((group + 1) % kGroups);
    rows.weigh_scores(patches - tile * kPatchTile, stage.scale);
    wait_for_mma_batches<0>();
    if (lane_id() == 0) barrier_at(ring.emptied[Ring::slot_of(tile - 1)]).arrive();
    rows.prepare_mixing();
  }
  __syncwarp();
  open_mma_batch();
  rows.start_mixing(ring, tiles - 1);
  wait_for_mma_batches<0>();
  pin_sums(rows.out);
  store_results(rows, stage, patches, head, blockIdx.x * kGroups * kPatchTile + warp * 16);
#endif
}

template <int kDim>
void launch_for(const PatchAttentionStage& stage, const TowerLaunch& on) {
  const int patches = on.picture.counts.patches;
  const dim3 grid(round_up(patches, kPatchTile) / 8, ceil_div(stage.heads, chunk_heads(stage.head_dim)), 3);
  operands_kernel<kDim><<<grid, 8 * kWarpSize, 0, on.stream>>>(stage, patches);
  if constexpr (kDim <= kMostWideDim) {
    if (on.gpu.warpgroups && !stage.windowed) {
      allow_all_shared_memory(reinterpret_cast<const void*>(wide_attention_kernel<kDim>));
      const dim3 wide_grid(ceil_div(patches, kGroups * kPatchTile), stage.heads);
      wide_attention_kernel<kDim><<<wide_grid, kWideThreads, sizeof(TileRing<kDim>), on.stream>>>(stage, patches);
      return;
    }
  }
  patch_tile_kernel<kDim>
      <<<dim3(ceil_div(patches, kPatchTile), stage.heads), kTileThreads, 0, on.stream>>>(stage, on.picture);
}

}  // namespace

void launch(const PatchAttentionStage& stage, const TowerLaunch& on) {
  const int dim = padded_tower_head_dim(stage.head_dim);
  (dim == 64 ? launch_for<64> : dim == 80 ? launch_for<80> : launch_for<128>)(stage, on);
  check(cudaGetLastError(), "launching attention");
}

}  // namespace trelliq::cuda
