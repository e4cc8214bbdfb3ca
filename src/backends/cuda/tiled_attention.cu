// Attention for steps with many rows. Rows that are decoding, or verifying drafts, take the split kernel.
// Prompts take the wide kernel, or else 64 or 128 queries by one head, shared among four warps, against keys in shared
// memory.
//
// Roofline, for tiles: 4 * head_dim operations for each query head and visible key, on fp16 tensor cores.

#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/query_rows.cuh"
#include "backends/cuda/split_attention.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
/// Much of a task is waiting, so each multiprocessor has several small ones.
constexpr int kSplitBlocks = 4;

template <class Head>
__global__ __launch_bounds__(kThreads, kSplitBlocks) void split_kernel(const __grid_constant__ AttentionStage stage,
                                                                       const __grid_constant__ StepView step) {
  __shared__ __align__(16) AttentionScratch<kWarps> scratch;
  const int splits = min(stage.partials.max_splits, stage.partials.granules(step.counts->most_lone_keys));
  WaitOnce wait([] { wait_for_earlier_kernels(); });
  const AttentionTasks<kHeadsPerTask> tasks(stage.partials, step.lone_rows, step.counts->lone_rows);
  for (int index = blockIdx.x; index < tasks.count(splits); index += gridDim.x) {
    tasks.take(step, index, [&](const AttentionTask& task) {
      SplitAttention<Head, kWarps> attention(stage, step, task, scratch);
      const int page = attention.start(wait);
      __syncthreads();
      attention.template finish<false>(page);
    });
  }
  wait();
}

/// The grid is (lone rows, blocks of channels / kWarps).
__global__ __launch_bounds__(kThreads) void merge_kernel(const __grid_constant__ AttentionStage stage,
                                                         const __grid_constant__ StepView step) {
  const int block = blockIdx.y * kWarps + warp_id();
  if (blockIdx.x >= step.counts->lone_rows || block * kBlock >= stage.out_stride) return wait_for_earlier_kernels();
  const int row = step.lone_rows[blockIdx.x];
  const Merge merge(stage.partials, blockIdx.x, step.rows[row].index, block);
  wait_for_earlier_kernels();
  store_activations(stage.out + static_cast<size_t>(row) * stage.out_stride, block, merge.read());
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
  wait_for_earlier_kernels();
  if (blockIdx.y >= tile.rows || item >= shape.heads + 2 * shape.kv_heads) return;
  const size_t row = tile.first_row + blockIdx.y;
  if (item == 0) {
    for (int channel = shape.heads * shape.head_dim + lane_id(); channel < stage.out_stride; channel += kWarpSize) {
      stage.out[row * stage.out_stride + channel] = 0;
    }
  }
  const int cached = item - shape.heads;
  const HeadKind kind = cached < 0 ? HeadKind::kQuery : cached % 2 == 0 ? HeadKind::kKey : HeadKind::kValue;
  HeadWork<Head, 2>(stage, step, kind, row, cached < 0 ? item : cached / 2)
      .run(scratch[warp_id()], stage.queries + (row * shape.heads + item) * kDim);
}

template <class Head>
__global__ __launch_bounds__(kThreads) void append_kernel(const __grid_constant__ AttentionStage stage,
                                                          const __grid_constant__ StepView step) {
  __shared__ __align__(16) float scratch[kWarps][kWidestHead];
  wait_for_earlier_kernels();
  append_heads<Head>(stage, step, scratch);
}

/// A warp's sets of 16 queries. With one, L2 and shared memory can't supply the keys as fast as they are multiplied,
/// but wide heads, and decoding a cache, leave no registers for two.
template <class Head>
constexpr int kQuerySets = Head::kDim <= 128 && Head::kKind == CacheKind::kHalves ? 2 : 1;

template <class Head>
constexpr int kTileParts = kQueryTileRows / (16 * kWarps * kQuerySets<Head>);

/// The grid is (heads, kTileParts for each tile).
template <class Head>
__global__ __launch_bounds__(kThreads) void tile_kernel(const __grid_constant__ AttentionStage stage,
                                                        const __grid_constant__ StepView step) {
  constexpr int kDim = Head::kDim;
  constexpr int kSets = kQuerySets<Head>;
  constexpr int kTileRows = kQueryTileRows / kTileParts<Head>;
  constexpr int kKeys = kSets * kDim <= 128 ? kPageTokens : kPageTokens / 2;
  // The padding spreads a matrix's eight rows over the banks.
  __shared__ __align__(16) uint16_t keys[kKeys][kDim + 8];
  __shared__ __align__(16) uint16_t values[kKeys][kDim + 8];
  const AttentionShape& shape = stage.partials.shape;
  const int head = blockIdx.x;
  const int kv_head = head / shape.group();
  const int part = gridDim.y - 1 - blockIdx.y;  // Later tiles see more keys, so they go first.
  const QueryTile whole = step.query_tiles[part / kTileParts<Head>];
  const int skipped = part % kTileParts<Head> * kTileRows;
  const QueryTile tile = {whole.first_row + skipped, min(kTileRows, whole.rows - skipped)};
  wait_for_earlier_kernels();
  if (tile.rows <= 0) return;
  const Row first_row = step.rows[tile.first_row];
  const int first_key = shape.first_visible(first_row.index);
  const int last_key = stage.last_visible(step.rows[tile.first_row + tile.rows - 1]);
  const int latest_first_key = shape.first_visible(first_row.index + tile.rows - 1);
  const int t = lane_id() % 4;

  // Sides beyond the tile repeat its last row, and aren't stored.
  const auto place_of = [&](int set, int side) -> int {
    return 16 * (threadIdx.x / kWarpSize * kSets + set) + 8 * side + lane_id() / 4;
  };
  const auto row_of = [&](int set, int side) { return tile.first_row + min(place_of(set, side), tile.rows - 1); };
  QueryRows<kDim, kKeys> sets[kSets];
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    const auto words = [&](int side) {
      const size_t query = static_cast<size_t>(row_of(set, side)) * shape.heads + head;
      return reinterpret_cast<const uint32_t*>(stage.queries + query * kDim) + t;
    };
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      sets[set].queries[i] = {words(0)[8 * i], words(1)[8 * i], words(0)[8 * i + 4], words(1)[8 * i + 4]};
  }

  // Registers don't last for a second set's queries between their uses.
  __shared__ uint4 parked[kSets > 1 ? kDim / 16 : 1][kThreads];
  if constexpr (kSets > 1) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) parked[i][threadIdx.x] = sets[1].queries[i];
  }

  // Tokens that no query sees become zeros: they may hold anything, and 0 times NaN isn't 0.
  const auto stage_tokens = [&](bool of_values, int page, int start) {
    const CachedSide<Head> side(stage, page, kv_head, of_values);
    const int channel = 8 * threadIdx.x % kDim;
#pragma unroll(kDim == kWidestHead && Head::kKind != CacheKind::kHalves ? (Head::kRotated ? 1 : 2) : kKeys)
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
  int page = page_of(stage, step, first_row, start);
  stage_tokens(false, page, start);
  for (; start <= last_key; start += kKeys) {
    wait_for_copies();
    __syncthreads();
    stage_tokens(true, page, start);
    const bool more = start + kKeys <= last_key;
    if (more) page = page_of(stage, step, first_row, start + kKeys);
    if constexpr (kSets > 1) {
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) sets[1].queries[i] = parked[i][threadIdx.x];
    }
    score_keys(sets, [&](int key, int channel) { return &keys[key][channel]; });
    wait_for_copies();
    __syncthreads();
    if (more) stage_tokens(false, page, start + kKeys);
    if (stage.cap.limit != 0) {
#pragma unroll
      for (auto& rows : sets) rows.cap(stage.cap);
    }
    if (start < latest_first_key || start + kKeys - 1 > first_row.index) {
#pragma unroll
      for (int i = 0; i < 2 * kSets; ++i) {
        const Row& row = step.rows[row_of(i / 2, i % 2)];
        sets[i / 2].mask(i % 2, shape.first_visible(row.index) - start, stage.last_visible(row) - start);
      }
    }
    weigh_scores(sets, shape.scale * kLog2E);
    mix_values(sets, [&](int key, int channel) { return &values[key][channel]; });
  }

#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    if constexpr (Head::kRotated) rotate_back<kDim>(sets[set].out);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (stage.sinks != nullptr) sets[set].add_sink(side, __ldg(stage.sinks + head));
      float* to = stage.out + static_cast<size_t>(row_of(set, side)) * stage.out_stride + head * shape.head_dim;
      sets[set].store(side, place_of(set, side) < tile.rows ? to : nullptr, shape.head_dim);
    }
  }
}

}  // namespace

void launch(const AttentionStage& stage, const TiledLaunch& on) {
  const AttentionShape& shape = stage.partials.shape;
  with_head_type(stage, [&]<class Head>(Head) {
    if (on.counts.lone_rows > 0) {
      launch_early(split_kernel<Head>, {kSplitBlocks * on.gpu.multiprocessors, kThreads}, on, stage, on.step);
      const dim3 grid(on.counts.lone_rows, ceil_div(stage.out_stride, kWarps * kBlock));
      launch_early(merge_kernel, {grid, kThreads}, on, stage, on.step);
    }
    if (on.counts.query_tiles == 0) return;
    const dim3 grid(ceil_div(shape.heads + 2 * shape.kv_heads, kWarps), kQueryTileRows, on.counts.query_tiles);
    launch_early(heads_kernel<Head>, {grid, kThreads}, on, stage, on.step);
    if (on.gpu.warpgroups) return launch_wide_attention(stage, on);
    launch_early(tile_kernel<Head>, {dim3(shape.heads, kTileParts<Head> * on.counts.query_tiles), kThreads}, on, stage,
                 on.step);
  });
}

void launch(const AppendStage& stage, const TiledLaunch& on) {
  const int blocks = ceil_div(on.counts.rows * 2 * stage.attention.partials.shape.kv_heads, kWarps);
  with_head_type(stage.attention, [&]<class Head>(Head) {
    launch_early(append_kernel<Head>, {blocks, kThreads}, on, stage.attention, on.step);
  });
}

}  // namespace trelliq::cuda
