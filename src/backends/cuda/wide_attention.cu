// Attention for prompts, on Hopper. A thread block takes one head of a tile of 128 queries. One warpgroup brings keys
// and values from the cache into a ring, decoding them if need be. Two more have 64 queries each, and take turns at the
// tensor cores: while one multiplies, the other works on its softmax.
//
// Roofline: 4 * head_dim operations for each query head and visible key, on fp16 tensor cores.

#include "backends/cuda/heads.cuh"
#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"
#include "backends/cuda/query_rows.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace trelliq::cuda {
namespace {

constexpr int kGroups = 2;
constexpr int kGroupRows = kQueryTileRows / kGroups;
constexpr int kThreads = (kGroups + 1) * kGroupThreads;

/// Rows of halves as swizzled MMA operands: panels of 64 channels, one after another.
template <int kRows, int kDim>
struct Panels {
  uint4 pieces[kDim / 64][kRows][8];

  __device__ __forceinline__ uint4* at(int row, int channel) {
    return &pieces[channel / 64][row][channel / 8 % 8 ^ row % 8];
  }

  /// With 16 channels from this one as k.
  __device__ __forceinline__ uint64_t along_channels(int channel) const {
    return swizzled_operand(shared_address(pieces)) + channel / 64 * kRows * 8 + channel % 64 / 8;
  }

  /// With 16 rows from this one as k.
  __device__ __forceinline__ uint64_t along_rows(int row) const {
    return swizzled_panels(shared_address(pieces), sizeof pieces[0]) + row * 8;
  }
};

/// The slots get the first keys, then for each round its keys and the values of the round before, and the last values.
template <int kDim>
struct Ring {
  /// As many as leave registers for their scores.
  static constexpr int kKeys = kDim <= 128 ? 128 : 64;
  static constexpr int kSlots = kDim <= 128 ? 6 : 5;

  Panels<kGroupRows, kDim> queries[kGroups];
  Panels<kKeys, kDim> slots[kSlots];
  uint64_t filled[kSlots];
  uint64_t emptied[kSlots];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// The grid is (heads, tiles).
struct Task {
  QueryTile tile;
  int first_key;
  int last_key;
  int start;  // Of the first round.
  int rounds;

  __device__ __forceinline__ Task(const AttentionStage& stage, const StepView& step, int keys)
      : tile(step.query_tiles[gridDim.y - 1 - blockIdx.y]),  // Later tiles see more keys, so they go first.
        first_key(uniform(stage.partials.shape.first_visible(step.rows[tile.first_row].index))),
        last_key(uniform(stage.last_visible(step.rows[tile.first_row + tile.rows - 1]))),
        start(first_key / keys * keys),
        rounds((last_key - start) / keys + 1) {}

  /// Places beyond the tile repeat its last row.
  [[nodiscard]] __device__ __forceinline__ int row_at(int place) const {
    return tile.first_row + min(place, tile.rows - 1);
  }
};

template <class Head>
class Producer {
  static constexpr int kDim = Head::kDim;
  static constexpr int kKeys = Ring<kDim>::kKeys;
  static constexpr int kPages = kKeys / kPageTokens;
  static constexpr int kRowsAtOnce = 8 * kGroupThreads / kDim;

 public:
  __device__ __forceinline__ Producer(const AttentionStage& stage, const StepView& step, const Task& task,
                                      Ring<kDim>& ring)
      : stage_(stage), step_(step), task_(task), ring_(ring) {}

  __device__ __forceinline__ void run() {
    Pages earlier = {};
    Pages pages = look_up(task_.start);
    wait_for_earlier_kernels();
    fetch_queries();
    for (int round = 0; round <= task_.rounds; ++round) {
      const int start = task_.start + round * kKeys;
      const Pages next = look_up(start + kKeys);
      if (round < task_.rounds) fill(false, pages, start);
      if (round > 0) fill(true, earlier, start - kKeys);
      earlier = pages;
      pages = next;
    }
    hand_over<0>();
  }

 private:
  struct Pages {
    int numbers[kPages];
  };

  __device__ __forceinline__ Pages look_up(int start) const {
    Pages pages;
#pragma unroll
    for (int i = 0; i < kPages; ++i) {
      const int first = start + i * kPageTokens;
      const bool seen = first + kPageTokens > task_.first_key && first <= task_.last_key;
      pages.numbers[i] = seen ? __ldg(table_ + first / kPageTokens) : 0;
    }
    return pages;
  }

  /// They land with the first keys.
  __device__ __forceinline__ void fetch_queries() {
#pragma unroll 4
    for (int place = row_; place < kQueryTileRows; place += kRowsAtOnce) {
      const size_t query = static_cast<size_t>(task_.row_at(place)) * stage_.partials.shape.heads + blockIdx.x;
      copy_async(ring_.queries[place / kGroupRows].at(place % kGroupRows, channel_),
                 stage_.queries + query * kDim + channel_);
    }
  }

  /// Tokens that no query sees become zeros: they may hold anything, and 0 times NaN isn't 0.
  __device__ __forceinline__ void fill(bool values, const Pages& pages, int start) {
    barrier_at(ring_.emptied[place_.slot]).wait(place_.parity ^ 1);
    auto& slot = ring_.slots[place_.slot];
#pragma unroll
    for (int i = 0; i < kPages; ++i) {
      const CachedSide<Head> side(stage_, pages.numbers[i], kv_head_, values);
      const auto seen = [&](int token) {
        return start + i * kPageTokens + token >= task_.first_key && start + i * kPageTokens + token <= task_.last_key;
      };
      constexpr int kInFlight = 4;
#pragma unroll(Head::kKind == CacheKind::kHalves ? kPageTokens : 1)
      for (int done = 0; done < kPageTokens; done += kInFlight * kRowsAtOnce) {
        [[maybe_unused]] uint4 raw[kInFlight];
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          const int token = done + j * kRowsAtOnce + row_;
          if constexpr (Head::kKind == CacheKind::kHalves) {
            copy_async(slot.at(i * kPageTokens + token, channel_), side.address(token, channel_), seen(token));
          } else {
            raw[j] = seen(token) ? side.load(token, channel_) : uint4{};
          }
        }
#pragma unroll
        for (int j = 0; j < kInFlight && Head::kKind != CacheKind::kHalves; ++j) {
          *slot.at(i * kPageTokens + done + j * kRowsAtOnce + row_, channel_) = side.decode(raw[j], channel_);
        }
      }
    }
    close_copy_batch();
    hand_over<1>();
    landing_ = place_.slot;
    place_.advance();
  }

  /// Passes on the slot that was filled before the latest kRunning.
  template <int kRunning>
  __device__ __forceinline__ void hand_over() const {
    if (landing_ < 0) return;
    wait_for_copy_batches<kRunning>();
    publish_to_engines();
    barrier_at(ring_.filled[landing_]).arrive();
  }

  const AttentionStage& stage_;
  const StepView& step_;
  const Task& task_;
  Ring<kDim>& ring_;
  const int* table_ = step_.pages + step_.rows[task_.tile.first_row].table(stage_.pool);
  const int kv_head_ = blockIdx.x / stage_.partials.shape.group();
  const int row_ = threadIdx.x % kGroupThreads * 8 / kDim;
  const int channel_ = threadIdx.x * 8 % kDim;
  RingPlace<Ring<kDim>::kSlots> place_;
  int landing_ = -1;
};

/// kPlain is AttentionStage::has_plain_scores().
template <class Head, bool kPlain>
class Consumer {
  static constexpr int kDim = Head::kDim;
  static constexpr int kKeys = Ring<kDim>::kKeys;

 public:
  __device__ __forceinline__ Consumer(const AttentionStage& stage, const StepView& step, const Task& task,
                                      Ring<kDim>& ring)
      : stage_(stage), task_(task), ring_(ring) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Row& row = step.rows[task.row_at(place_of(side))];
      first_[side] = stage.partials.shape.first_visible(row.index);
      last_[side] = stage.last_visible(row);
    }
  }

  __device__ __forceinline__ void run() {
    wait_for_earlier_kernels();
    const int first = take_slot();
    open_mma_batch();
    start_scores(first);
    wait_for_mma_batches<0>();
    release(first);
    weigh_scores(task_.start);
    prepare_mixing();
    for (int round = 1; round < task_.rounds; ++round) {
      const int keys = take_slot();
      const int values = take_slot();
      if (round > 1 || group_ > 0) wait_for_turn(group_);
      open_mma_batch();
      start_scores(keys);
      start_mixing(values);
      if (round + 1 < task_.rounds || group_ == 0) give_turn(1 - group_);
      wait_for_mma_batches<1>();
      release(keys);
      weigh_scores(task_.start + round * kKeys);
      wait_for_mma_batches<0>();
      release(values);
      prepare_mixing();
    }
    const int last = take_slot();
    open_mma_batch();
    start_mixing(last);
    wait_for_mma_batches<0>();
    pin_sums(rows_.out);
    store();
  }

 private:
  __device__ __forceinline__ int place_of(int side) const { return 16 * warp_ + 8 * side + lane_id() / 4; }

  __device__ __forceinline__ int take_slot() {
    const int slot = place_.slot;
    barrier_at(ring_.filled[slot]).wait(place_.parity);
    __syncwarp();
    place_.advance();
    return slot;
  }

  __device__ __forceinline__ void release(int slot) const { barrier_at(ring_.emptied[slot]).arrive(); }

  __device__ __forceinline__ void start_scores(int slot) {
#pragma unroll
    for (int channel = 0; channel < kDim; channel += 16) {
      start_mma(rows_.scores, ring_.queries[group_].along_channels(channel), ring_.slots[slot].along_channels(channel),
                channel > 0);
    }
    close_mma_batch();
  }

  __device__ __forceinline__ void start_mixing(int slot) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      start_mma<true>(rows_.out, weights_[key / 16], ring_.slots[slot].along_rows(key));
    close_mma_batch();
  }

  __device__ __forceinline__ void weigh_scores(int start) {
    pin_sums(rows_.scores);
    if (!kPlain && stage_.cap.limit != 0) rows_.cap(stage_.cap);
    if (__any_sync(kAllLanes, start < max(first_[0], first_[1]) || start + kKeys - 1 > min(last_[0], last_[1]))) {
#pragma unroll
      for (int side = 0; side < 2; ++side) rows_.mask(side, first_[side] - start, last_[side] - start);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) decays_[side] = rows_.weigh(side, stage_.partials.shape.scale * kLog2E);
    pin_sums(rows_.scores);
  }

  /// Once the round before has been mixed in.
  __device__ __forceinline__ void prepare_mixing() {
    pin_sums(rows_.out);
#pragma unroll
    for (int side = 0; side < 2; ++side) rows_.rescale(side, decays_[side]);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) weights_[key / 16] = pinned(rows_.weights(key));
    pin_sums(rows_.out);
  }

  __device__ __forceinline__ void store() {
    if constexpr (Head::kRotated) rotate_back<kDim>(rows_.out);
    const int head_dim = stage_.partials.shape.head_dim;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!kPlain && stage_.sinks != nullptr) rows_.add_sink(side, __ldg(stage_.sinks + blockIdx.x));
      float* to =
          stage_.out + static_cast<size_t>(task_.row_at(place_of(side))) * stage_.out_stride + blockIdx.x * head_dim;
      rows_.store(side, place_of(side) < task_.tile.rows ? to : nullptr, head_dim);
    }
  }

  const AttentionStage& stage_;
  const Task& task_;
  Ring<kDim>& ring_;
  const int warp_ = warp_id();
  const int group_ = warp_ / 4;
  RingPlace<Ring<kDim>::kSlots> place_;
  int first_[2];  // The keys that each side sees.
  int last_[2];
  QueryRows<kDim, kKeys> rows_;
  uint4 weights_[kKeys / 16];  // The latest round's.
  float decays_[2];
};

#endif

template <class Head, bool kPlain>
__global__ __launch_bounds__(kThreads, 1) void prompt_kernel(const __grid_constant__ AttentionStage stage,
                                                             const __grid_constant__ StepView step) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Own = Ring<Head::kDim>;
  constexpr int kLaunchRegisters = 168;  // For each of kThreads.
  constexpr int kConsumerRegisters = Head::kDim <= 128 ? 216 : 224;
  extern __shared__ __align__(1024) std::byte shared[];
  auto& ring = *reinterpret_cast<Own*>(shared);
  if (threadIdx.x < Own::kSlots) {
    barrier_at(ring.filled[threadIdx.x]).init(kGroupThreads);
    barrier_at(ring.emptied[threadIdx.x]).init(kGroups * kGroupThreads);
  }
  const Task task(stage, step, Own::kKeys);
  __syncthreads();
  if (warp_id() < 4 * kGroups) {
    grow_registers<kConsumerRegisters>();
    Consumer<Head, kPlain>(stage, step, task, ring).run();
  } else {
    shrink_registers<(kGroups + 1) * kLaunchRegisters - kGroups * kConsumerRegisters>();
    Producer<Head>(stage, step, task, ring).run();
  }
#endif
}

}  // namespace

void launch_wide_attention(const AttentionStage& stage, const TiledLaunch& on) {
  with_head_type(stage, [&]<class Head>(Head) {
    static_assert(sizeof(Ring<Head::kDim>) <= kWideSharedBytes);
    const dim3 grid(stage.partials.shape.heads, on.counts.query_tiles);
    launch_early(stage.has_plain_scores() ? prompt_kernel<Head, true> : prompt_kernel<Head, false>,
                 {grid, kThreads, sizeof(Ring<Head::kDim>)}, on, stage, on.step);
  });
}

}  // namespace trelliq::cuda
