// Attention for steps with many rows. Rows that are decoding, or verifying drafts, take the split kernel.
// Prompts take tiles of 64 queries by one head, a warp to 16 of them, against keys staged in shared memory.
//
// Roofline, for tiles: 4 * head_dim operations for each query head and visible key, on fp16 tensor cores.

#include "backends/cuda/launch.hpp"
#include "backends/cuda/split_attention.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = kQueryTileRows / 16;
constexpr int kThreads = kWarps * kWarpSize;

template <class Head>
__global__ __launch_bounds__(kStepThreads, 1) void split_kernel(const __grid_constant__ AttentionStage stage,
                                                                const __grid_constant__ StepView step) {
  __shared__ __align__(16) AttentionScratch scratch;
  for_each_task(stage.partials, step, step.lone_rows, step.counts->lone_rows,
                [&](const AttentionTask& task) { SplitAttention<Head>(stage, step, task, scratch).run(); });
}

/// The grid is (lone rows, blocks of channels / kWarps).
__global__ __launch_bounds__(kThreads) void merge_kernel(const __grid_constant__ AttentionStage stage,
                                                         const __grid_constant__ StepView step) {
  const int block = blockIdx.y * kWarps + warp_id();
  if (blockIdx.x >= step.counts->lone_rows || block * kBlock >= stage.out_stride) return;
  const int row = step.lone_rows[blockIdx.x];
  store_activations(stage.out + static_cast<size_t>(row) * stage.out_stride, block,
                    merge(stage.partials, blockIdx.x, step.rows[row].index, block));
}

/// The grid is (heads of q, k and v / kWarps, rows of a tile, tiles).
template <class Head>
__global__ __launch_bounds__(kThreads) void heads_kernel(const __grid_constant__ AttentionStage stage,
                                                         const __grid_constant__ StepView step) {
  constexpr int kDim = Head::kDim;
  __shared__ __align__(16) float scratch[kWarps][kDim];
  const AttentionShape& shape = stage.partials.shape;
  const QueryTile tile = step.query_tiles[blockIdx.z];
  const int item = blockIdx.x * kWarps + warp_id();
  if (blockIdx.y >= tile.rows || item >= shape.heads + 2 * shape.kv_heads) return;
  const size_t row = tile.first_row + blockIdx.y;
  if (item == 0) {
    for (int channel = shape.heads * shape.head_dim + lane_id(); channel < stage.out_stride; channel += kWarpSize) {
      stage.out[row * stage.out_stride + channel] = 0;
    }
  }
  const int cached = item - shape.heads;
  const HeadKind kind = cached < 0 ? HeadKind::kQuery : cached % 2 == 0 ? HeadKind::kKey : HeadKind::kValue;
  prepare_head<Head, 2>(stage, step, kind, row, cached < 0 ? item : cached / 2, scratch[warp_id()],
                        stage.queries + (row * shape.heads + item) * kDim);
}

template <class Head>
__global__ __launch_bounds__(kThreads) void append_kernel(const __grid_constant__ AttentionStage stage,
                                                          const __grid_constant__ StepView step) {
  __shared__ __align__(16) float scratch[kWarps][kMaxHeadDim];
  append_heads<Head>(stage, step, scratch);
}

/// One warp's 16 queries. Lane 4g + t has queries g and g + 8, called its two sides.
template <int kDim>
struct QueryRows {
  static constexpr int kKeys = kDim <= 128 ? kPageTokens : kPageTokens / 2;
  using Staged = uint16_t[kKeys][kDim + 8];  // The padding spreads a matrix's eight rows over the banks.

  uint4 queries[kDim / 16];
  float out[kDim / 8][4] = {};
  float scores[kKeys / 8][4];
  float best[2] = {kNoScore, kNoScore};
  float total[2] = {};

  __device__ __forceinline__ void score(const Staged& keys) {
    const int lane = lane_id();
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
    for (int channel = 0; channel < kDim; channel += 16) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const uint4 k = load_matrices<false>(&keys[key + lane / 16 * 8 + lane % 8][channel + lane / 8 % 2 * 8]);
        mma(scores[key / 8], queries[channel / 16], k.x, k.y);
        mma(scores[key / 8 + 1], queries[channel / 16], k.z, k.w);
      }
    }
  }

  /// Keeps the scores of the staged keys from `first` to `last`.
  __device__ __forceinline__ void mask(int side, int first, int last) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      if (key < first || key > last) scores[i / 2][2 * side + i % 2] = -INFINITY;
    }
  }

  /// Turns scores into weights relative to the best so far.
  __device__ __forceinline__ void weigh(int side, float scale) {
    float highest = -INFINITY;
#pragma unroll
    for (const auto& four : scores) highest = fmaxf(highest, fmaxf(four[2 * side], four[2 * side + 1]));
    highest = fmaxf(best[side], warp_max<4>(highest) * scale);
    const float decay = fast_exp2(best[side] - highest);
    best[side] = highest;
    total[side] *= decay;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      float& score = scores[i / 2][2 * side + i % 2];
      score = fast_exp2(score * scale - highest);
      total[side] += score;
    }
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) out[i / 2][2 * side + i % 2] *= decay;
  }

  __device__ __forceinline__ void mix(const Staged& values) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const float* early = scores[key / 8];
      const float* late = scores[key / 8 + 1];
      const uint4 weights = {pack_halves(early[0], early[1]), pack_halves(early[2], early[3]),
                             pack_halves(late[0], late[1]), pack_halves(late[2], late[3])};
#pragma unroll
      for (int channel = 0; channel < kDim; channel += 16) {
        const uint4 v = load_matrices<true>(&values[key + lane_id() % 16][channel + lane_id() / 16 * 8]);
        mma(out[channel / 8], weights, v.x, v.y);
        mma(out[channel / 8 + 1], weights, v.z, v.w);
      }
    }
  }

  /// Channel 8i + 2t + e is out[i][e], so three of a group's five steps stay within a lane.
  __device__ __forceinline__ void rotate_back() {
    const auto turn = [](float& low, float& high) {
      const float sum = low + high;
      high = low - high;
      low = sum;
    };
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      float& own = out[i / 4][i % 4];
      own = butterfly(butterfly(own, 1), 2) * kGroupHadamardScale;
    }
#pragma unroll
    for (int distance = 1; distance <= 8; distance *= distance == 1 ? 4 : 2) {
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) {
        if ((i & distance) == 0) turn(out[i / 4][i % 4], out[(i + distance) / 4][(i + distance) % 4]);
      }
    }
  }
};

/// The grid is (heads, tiles).
template <class Head>
__global__ __launch_bounds__(kThreads) void tile_kernel(const __grid_constant__ AttentionStage stage,
                                                        const __grid_constant__ StepView step) {
  constexpr int kDim = Head::kDim;
  using Rows = QueryRows<kDim>;
  constexpr int kKeys = Rows::kKeys;
  __shared__ __align__(16) typename Rows::Staged keys;
  __shared__ __align__(16) typename Rows::Staged values;
  const AttentionShape& shape = stage.partials.shape;
  const int head = blockIdx.x;
  const int kv_head = head / shape.group();
  const QueryTile tile = step.query_tiles[gridDim.y - 1 - blockIdx.y];  // Later tiles see more keys, so they go first.
  const Row first_row = step.rows[tile.first_row];
  const int first_key = shape.first_visible(first_row.index);
  const int last_key = first_row.index + tile.rows - 1;
  const int t = lane_id() % 4;

  // Sides beyond the tile repeat its last row, and aren't stored.
  const int place = warp_id() * 16 + lane_id() / 4;
  const int places[2] = {min(place, tile.rows - 1), min(place + 8, tile.rows - 1)};
  const auto query_words = [&](int side) {
    const size_t query = static_cast<size_t>(tile.first_row + places[side]) * shape.heads + head;
    return reinterpret_cast<const uint32_t*>(stage.queries + query * kDim) + t;
  };
  Rows rows;
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    rows.queries[i] = {query_words(0)[8 * i], query_words(1)[8 * i], query_words(0)[8 * i + 4],
                       query_words(1)[8 * i + 4]};
  }

  // Tokens that no query sees become zeros: they may hold anything, and 0 times NaN isn't 0.
  const auto stage_tokens = [&](bool of_values, int page, int start) {
    const CachedSide<Head> side(stage, page, kv_head, of_values);
    const int channel = 8 * threadIdx.x % kDim;
#pragma unroll
    for (int done = 0; done < kKeys; done += 8 * kThreads / kDim) {
      const int key = done + 8 * threadIdx.x / kDim;
      const int token = static_cast<unsigned>(start) % kPageTokens + key;
      const bool seen = start + key >= first_key && start + key <= last_key;
      auto* to = reinterpret_cast<uint4*>(&(of_values ? values : keys)[key][channel]);
      if constexpr (Head::kKind == CacheKind::kHalves) {
        copy_async(to, side.address(token, channel), seen);
      } else {
        *to = side.decode(seen ? side.load(token, channel) : uint4{}, channel);
      }
    }
  };

  int start = first_key / kKeys * kKeys;
  int page = page_of(step, first_row, start);
  stage_tokens(false, page, start);
  for (; start <= last_key; start += kKeys) {
    wait_for_copies();
    __syncthreads();
    stage_tokens(true, page, start);
    const bool more = start + kKeys <= last_key;
    if (more) page = page_of(step, first_row, start + kKeys);
    rows.score(keys);
    wait_for_copies();
    __syncthreads();
    if (more) stage_tokens(false, page, start + kKeys);
    const bool all_visible = start >= shape.first_visible(last_key) && start + kKeys - 1 <= first_row.index;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int index = first_row.index + places[side];
      if (!all_visible) rows.mask(side, shape.first_visible(index) - start, index - start);
      rows.weigh(side, shape.scale * kLog2E);
    }
    rows.mix(values);
  }
  if constexpr (Head::kRotated) rows.rotate_back();

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float inverse = 1 / warp_sum<4>(rows.total[side]);
    if (place + 8 * side >= tile.rows) continue;
    float* to =
        stage.out + static_cast<size_t>(tile.first_row + places[side]) * stage.out_stride + head * shape.head_dim;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      if (8 * i + 2 * t >= shape.head_dim) continue;
      reinterpret_cast<float2&>(to[8 * i + 2 * t]) = {rows.out[i][2 * side] * inverse,
                                                      rows.out[i][2 * side + 1] * inverse};
    }
  }
}

}  // namespace

void launch(const AttentionStage& stage, const TiledLaunch& on) {
  const AttentionShape& shape = stage.partials.shape;
  with_head_type(stage, [&]<class Head>(Head) {
    if (on.counts.lone_rows > 0) {
      split_kernel<Head><<<on.multiprocessors, kStepThreads, 0, on.stream>>>(stage, on.step);
      const dim3 grid(on.counts.lone_rows, ceil_div(stage.out_stride, kWarps * kBlock));
      merge_kernel<<<grid, kThreads, 0, on.stream>>>(stage, on.step);
    }
    if (on.counts.query_tiles > 0) {
      const dim3 grid(ceil_div(shape.heads + 2 * shape.kv_heads, kWarps), kQueryTileRows, on.counts.query_tiles);
      heads_kernel<Head><<<grid, kThreads, 0, on.stream>>>(stage, on.step);
      tile_kernel<Head><<<dim3(shape.heads, on.counts.query_tiles), kThreads, 0, on.stream>>>(stage, on.step);
    }
  });
  check(cudaGetLastError(), "launching attention");
}

void launch(const AppendStage& stage, const TiledLaunch& on) {
  const int blocks = ceil_div(on.counts.rows * 2 * stage.attention.partials.shape.kv_heads, kWarps);
  with_head_type(stage.attention, [&]<class Head>(Head) {
    append_kernel<Head><<<blocks, kThreads, 0, on.stream>>>(stage.attention, on.step);
  });
  check(cudaGetLastError(), "launching attention");
}

}  // namespace trelliq::cuda
