// Attention with broad heads for the tiles of a prompt. A thread block takes 64 queries that share a key head, which
// are all its query heads of a few rows, against keys in shared memory. A warp has registers for half of the channels
// of 16 queries, so two warps add up their scores, and each keeps its half of the result.
//
// Roofline: reading each key from shared memory once for every 16 queries.

#include "backends/cuda/broad_heads.cuh"
#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/query_rows.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kQueries = kWarps / 2 * kTile;
constexpr int kKeys = kPageTokens / 2;
constexpr int kOwnChannels = kMaxHeadDim / 2;
/// A warp's MMAs for its half of what a latent key has beyond those.
constexpr int kTailSteps = (kBroadestTiledHead - kMaxHeadDim) / 2 / kTile;

using Tokens = uint16_t[kKeys][kBroadestTiledHead + 8];  // The padding spreads a matrix's eight rows over the banks.
using Rows = QueryRows<kOwnChannels, kKeys>;

/// A thread block's queries, numbered [row][head of the group] from the start of their tile.
struct Queries {
  int first_row;
  int group;
  int kv_head;
  int first;
  int end;

  /// Numbers beyond the end repeat the last.
  __device__ __forceinline__ int row_of(int number) const { return first_row + quick_div(min(number, end - 1), group); }
  __device__ __forceinline__ int head_of(int number) const { return kv_head * group + min(number, end - 1) % group; }
  /// This lane's.
  __device__ __forceinline__ int on_side(int side) const {
    return first + threadIdx.x / (2 * kWarpSize) * kTile + 8 * side + lane_id() / 4;
  }
};

struct Memory {
  Tokens tokens[2];  // Keys and values, or if those are the same, this round's and the next's.
  float4 scores[kKeys / 8][kThreads];
  // Registers have no room for these.
  uint4 tails[kTailSteps][kThreads];
  Queries queries;
};
static_assert(sizeof(Memory) <= kSmallSharedBytes);

__device__ __forceinline__ int own_half() { return threadIdx.x / kWarpSize % 2; }
__device__ __forceinline__ int tail_channel(int step) { return kMaxHeadDim + (own_half() * kTailSteps + step) * kTile; }

__device__ __forceinline__ void load_queries(const BroadHeads& heads, const Queries& queries, Rows& rows,
                                             Memory& memory) {
  const int dim = heads.padded_dim();
  const auto words = [&](int side) {
    const int query = queries.on_side(side);
    const size_t head = static_cast<size_t>(queries.row_of(query)) * heads.query_heads() + queries.head_of(query);
    return reinterpret_cast<const uint32_t*>(heads.attention.queries + head * dim) + lane_id() % 4;
  };
  const uint32_t* sides[2] = {words(0), words(1)};
  const auto operand = [&](int channel) {
    const int at = channel / 2;
    return channel < dim ? uint4{sides[0][at], sides[1][at], sides[0][at + 4], sides[1][at + 4]} : uint4{};
  };
#pragma unroll
  for (int i = 0; i < kOwnChannels / kTile; ++i) rows.queries[i] = operand(own_half() * kOwnChannels + i * kTile);
#pragma unroll
  for (int i = 0; i < kTailSteps; ++i) memory.tails[i][threadIdx.x] = operand(tail_channel(i));
}

/// The one that this thread helps to stage, of a round's.
__device__ __forceinline__ int own_key() { return threadIdx.x * kKeys / kThreads; }

/// Channels beyond the head, and tokens that aren't `seen`, become zeros: the rest of a page
/// may hold anything, and 0 times NaN isn't 0.
template <class Head>
__device__ __forceinline__ void stage_tokens(const BroadSide<Head>& side, unsigned place, bool seen, Tokens& to) {
  constexpr int kApart = 8 * kThreads / kKeys;
  const CachedSide<Head> page = side.page_at(place);
  const int token = place % kPageTokens;
  const int channel = 8 * threadIdx.x % kApart;
  uint16_t* own = &to[own_key()][channel];
#pragma unroll(Head::kKind == CacheKind::kHalves ? kBroadestTiledHead / kApart : 3)
  for (int done = 0; done < kBroadestTiledHead; done += kApart) {
    const bool present = seen && channel + done < side.dim();
    if constexpr (Head::kKind == CacheKind::kHalves) {
      copy_async(own + done, page.address(token, channel + done), present);
    } else {
      reinterpret_cast<uint4&>(own[done]) = page.decode(present ? page.load(token, channel, done) : uint4{}, channel);
    }
  }
}

/// Leaves this warp's part of the scores for its partner.
__device__ __forceinline__ void score_half(Rows (&sets)[1], const Tokens& keys, bool has_tail, Memory& memory) {
  auto& scores = sets[0].scores;
  score_keys(sets, [&](int key, int channel) { return &keys[key][own_half() * kOwnChannels + channel]; });
  if (has_tail) {
#pragma unroll
    for (int i = 0; i < kTailSteps; ++i) {
      const uint4 tail = memory.tails[i][threadIdx.x];
#pragma unroll
      for (int key = 0; key < kKeys; key += kTile) {
        const uint4 k = load_keys(key, tail_channel(i), [&](int row, int channel) { return &keys[row][channel]; });
        mma(scores[key / 8], tail, k.x, k.y);
        mma(scores[key / 8 + 1], tail, k.z, k.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kKeys / 8; ++i)
    memory.scores[i][threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
}

/// Both get the same bits, so they agree on every weight.
__device__ __forceinline__ void add_partner(Rows& rows, const Memory& memory) {
#pragma unroll
  for (int i = 0; i < kKeys / 8; ++i) {
    const float4 other = memory.scores[i][threadIdx.x ^ kWarpSize];
#pragma unroll
    for (int j = 0; j < 4; ++j) rows.scores[i][j] += channel_of(other, j);
  }
}

/// As each row's only span.
__device__ __forceinline__ void store_results(const AttentionStage& stage, const Queries& queries, Rows& rows) {
  const Partials& partials = stage.partials;
  const int first_channel = own_half() * kOwnChannels;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = queries.on_side(side);
    if (stage.sinks != nullptr) rows.add_sink(side, __ldg(stage.sinks + queries.head_of(query)));
    const size_t head = static_cast<size_t>(queries.row_of(query)) * partials.shape.heads + queries.head_of(query);
    float* to = query < queries.end ? partials.values + head * partials.shape.head_dim + first_channel : nullptr;
    rows.store(side, to, partials.shape.head_dim - first_channel);
    if (to != nullptr && first_channel == 0 && lane_id() % 4 == 0) partials.log_sums[head] = 0;
  }
}

/// The grid is (key heads, parts of a tile, tiles).
template <class Head>
__global__ __launch_bounds__(kThreads, 1) void broad_kernel(const __grid_constant__ BroadHeads heads,
                                                            const __grid_constant__ StepView step) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& memory = *reinterpret_cast<Memory*>(shared);
  const AttentionStage& stage = heads.attention;
  const AttentionShape& shape = stage.partials.shape;
  // Later queries see more keys, so they go first.
  const QueryTile tile = step.query_tiles[gridDim.z - 1 - blockIdx.z];
  const int first = (gridDim.y - 1 - blockIdx.y) * kQueries;
  const Queries queries = {tile.first_row, shape.group(), static_cast<int>(blockIdx.x), first,
                           min(first + kQueries, tile.rows * shape.group())};
  wait_for_earlier_kernels();
  if (first >= queries.end) return;
  const int first_index = step.rows[queries.row_of(first)].index;
  const Row& last_row = step.rows[queries.row_of(queries.end)];
  const int first_key = shape.first_visible(first_index);
  const int last_key = stage.last_visible(last_row);
  const int latest_first_key = shape.first_visible(last_row.index);

  Rows sets[1];
  Rows& rows = sets[0];
  load_queries(heads, queries, rows, memory);
  if (threadIdx.x == 0) memory.queries = queries;
  const auto fetch = [&](bool values, int start, Tokens& to) {
    const int key = start + own_key();
    stage_tokens(BroadSide<Head>(heads, queries.kv_head, values), place_of(heads, step, tile.first_row, key),
                 key >= first_key && key <= last_key, to);
  };

  int start = first_key / kKeys * kKeys;
  fetch(false, start, memory.tokens[0]);
  // Without values, the buffers take turns with the keys. With them, each is filled while the other is read.
  for (int buffer = 0; start <= last_key; start += kKeys) {
    const bool more = start + kKeys <= last_key;
    const bool has_values = !heads.keys_only;
    wait_for_copies();
    __syncthreads();
    if (more || has_values) fetch(has_values, has_values ? start : start + kKeys, memory.tokens[1 - buffer]);
    score_half(sets, memory.tokens[buffer], heads.dim > kMaxHeadDim, memory);
    if (has_values) wait_for_copies();
    __syncthreads();
    if (more && has_values) fetch(false, start + kKeys, memory.tokens[buffer]);
    add_partner(rows, memory);
    if (stage.cap.limit != 0) rows.cap(stage.cap);
    if (start < latest_first_key || start + kKeys - 1 > first_index) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Row& row = step.rows[memory.queries.row_of(memory.queries.on_side(side))];
        rows.mask(side, shape.first_visible(row.index) - start, stage.last_visible(row) - start);
      }
    }
    weigh_scores(sets, shape.scale * kLog2E);
    const Tokens& values = memory.tokens[has_values ? 1 : buffer];
    mix_values(sets, [&](int key, int channel) { return &values[key][own_half() * kOwnChannels + channel]; });
    if (!has_values) buffer = 1 - buffer;
  }
  if constexpr (Head::kRotated) rotate_back<kOwnChannels>(rows.out);
  store_results(stage, memory.queries, rows);
}

}  // namespace

void launch_broad_prompts(const BroadHeads& heads, const TiledLaunch& on) {
  const AttentionShape& shape = heads.attention.partials.shape;
  const dim3 grid(shape.kv_heads, ceil_div(kQueryTileRows * shape.group(), kQueries), on.counts.query_tiles);
  with_cache_kind<kAnyDim>(heads.attention.format.kind, [&]<class Head>(Head) {
    launch_early(broad_kernel<Head>, {grid, kThreads, sizeof(Memory)}, on, heads, on.step);
  });
}

}  // namespace trelliq::cuda
