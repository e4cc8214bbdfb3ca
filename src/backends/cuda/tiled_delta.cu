// A gated delta net for steps with many rows. Long runs take the chunked form, on tensor cores; short ones, and the
// unfolded ends of long ones, then go a token at a time.
//
// In a chunk that starts from the state S, with D(i, j) the decay from after token j through token i:
//
//   delta[i] = rate[i] * (v[i] - D(i, start) * k[i] @ S - sum over j < i of D(i, j) * (k[i] . k[j]) * delta[j])
//   out[i]   = D(i, start) * q[i] @ S + sum over j <= i of D(i, j) * (q[i] . k[j]) * delta[j]
//
// The first is a triangular system whose matrix doesn't involve S, so it is inverted for all chunks at once. What is
// left to do in order is five small products a chunk. S stays in fp32, and is rounded only as their operand.
//
// Roofline: reading the projections and writing the results, about 130 KB a token for 48 heads.

#include "backends/cuda/delta_recurrent.cuh"
#include "backends/cuda/kernel_launch.cuh"
#include "backends/cuda/launch.hpp"

namespace trelliq::cuda {
namespace {

constexpr int kMostPrepareWarps = 8;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

/// A 16x16 product as two MMA results: [j / 8][2 * (i / 8) + j % 2] for i = g or g + 8, and j = 2t, 2t + 1 or 8 more.
using Square = float[2][4];

__device__ __forceinline__ int square_row(int item) { return lane_id() / 4 + item % 4 / 2 * 8; }
__device__ __forceinline__ int square_column(int item) { return item / 4 * 8 + lane_id() % 4 * 2 + item % 2; }

__device__ __forceinline__ uint4 as_operand(const float (&early)[4], const float (&late)[4]) {
  return {pack_halves(early[0], early[1]), pack_halves(early[2], early[3]), pack_halves(late[0], late[1]),
          pack_halves(late[2], late[3])};
}

/// This lane's address for loading 16 columns of a matrix with the second eight tokens last.
template <class Matrix>
__device__ __forceinline__ const uint16_t* tokens_last(const Matrix& matrix, int column) {
  return &matrix[lane_id() / 16 * 8 + lane_id() % 8][column + lane_id() / 8 % 2 * 8];
}

/// And with the second eight columns last.
template <class Matrix>
__device__ __forceinline__ const uint16_t* columns_last(const Matrix& matrix, int column) {
  return &matrix[lane_id() % 16][column + lane_id() / 16 * 8];
}

/// sums += a @ (16 columns of a chunk's matrix)^T.
template <class Matrix>
__device__ __forceinline__ void multiply_tokens(Square& sums, uint4 a, const Matrix& matrix, int column = 0) {
  const uint4 b = load_matrices<false>(tokens_last(matrix, column));
  mma(sums[0], a, b.x, b.y);
  mma(sums[1], a, b.z, b.w);
}

/// Chunks are copied whole, so their padding is written too.
template <class Matrix>
__device__ __forceinline__ void clear_padding(Matrix& matrix) {
  if (lane_id() < kChunkTokens) reinterpret_cast<uint4*>(matrix[lane_id()])[sizeof matrix[0] / sizeof(uint4) - 1] = {};
}

/// One head of q, k or v through the convolution. Tokens beyond the chunk's get zeros.
template <class Store>
__device__ __forceinline__ void convolve_chunk(const DeltaHead& head, int input, const StepView& step,
                                               const StateChunk& chunk, const Store& store) {
  const Convolution convolution(head, input);
  const Row& first = step.rows[chunk.first_row];
  float4 window[kMaxConvWidth] = {};
  for (int token = -kEarlierTaps; token < kChunkTokens; ++token) {
#pragma unroll
    for (int tap = 0; tap < kEarlierTaps; ++tap) window[tap] = window[tap + 1];
    if (chunk.first_row + token >= chunk.run_begin) {
      if (token < chunk.rows()) window[kEarlierTaps] = head.read<2>(input, chunk.first_row + token);
    } else if (first.index + token >= 0) {
      window[kEarlierTaps] = __ldcg(head.kept_input(input, first.slot, first.index + token));
    }
    if (token < 0) continue;
    store(token, token < chunk.rows() ? pack_halves(convolution([&](int tap) { return window[tap]; })) : uint2{});
  }
}

/// Leaves a or b, for each value head of a group, in that head's `since_start` or `until_end`.
__device__ __forceinline__ void read_gates(const DeltaHead& leader, int input, const StateChunk& chunk,
                                           ValueChunk* chunks) {
  const int group = leader.stage.shape.group();
  for (int member = lane_id(); member - lane_id() < group; member += kWarpSize) {
    const int channel = member < group ? leader.first_channel(input) + member : kNoChannel;
    for (int token = 0; token < chunk.rows(); ++token) {
      const float value = gather_one<8>(leader.stage.inputs[input].source, chunk.first_row + token, channel);
      if (member < group) (input == kDeltaA ? chunks[member].since_start : chunks[member].until_end)[token] = value;
    }
  }
}

/// One warp works out what a value head's chunk needs beside its values. Both halves of it take the same tokens.
__device__ __forceinline__ void solve_chunk(const DeltaHead& head, int rows, const KeyChunk& shared, ValueChunk& out,
                                            float (&system)[kChunkTokens][kChunkTokens + 1]) {
  const int token = lane_id() % kChunkTokens;
  const auto of_token = [](float value, int which) { return __shfl_sync(kAllLanes, value, which); };
  const float rate = token < rows ? sigmoid(out.until_end[token]) : 0;
  float log_decay = token < rows ? Decay(head).logarithm(out.since_start[token]) : 0;
  for (int distance = 1; distance < kChunkTokens; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, log_decay, distance);
    if (token >= distance) log_decay += earlier;
  }
  const float whole = of_token(log_decay, kChunkTokens - 1);
  __syncwarp();
  if (lane_id() < kChunkTokens) {
    out.since_start[token] = __expf(log_decay);
    out.until_end[token] = __expf(whole - log_decay);
  }

  clear_padding(out.solve);
  clear_padding(out.mix);

  Square overlaps = {};
  Square scores = {};
#pragma unroll
  for (int column = 0; column < kMaxDeltaDim; column += 16) {
    multiply_tokens(overlaps, load_matrices<false>(columns_last(shared.keys, column)), shared.keys, column);
    multiply_tokens(scores, load_matrices<false>(columns_last(shared.queries, column)), shared.keys, column);
  }
#pragma unroll
  for (int item = 0; item < 8; ++item) {
    const int i = square_row(item);
    const int j = square_column(item);
    const float decay = __expf(of_token(log_decay, i) - of_token(log_decay, min(i, j)));
    system[i][j] = of_token(rate, i) * decay * overlaps[item / 4][item % 4];
    out.mix[i][j] = static_cast<uint16_t>(pack_halves(j <= i ? decay * scores[item / 4][item % 4] : 0, 0));
  }
  __syncwarp();

  float column[kChunkTokens];  // Forward substitution, a column to a lane.
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i) {
    column[i] = i == token ? rate : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) column[i] -= system[i][j] * column[j];
    if (lane_id() < kChunkTokens) out.solve[i][token] = static_cast<uint16_t>(pack_halves(column[i], 0));
  }
  __syncwarp();
}

/// The grid is (chunks, key heads).
__global__ __launch_bounds__(kMostPrepareWarps* kWarpSize,
                             kOnHopper ? 3 : 2) void chunk_kernel(const __grid_constant__ DeltaStage stage,
                                                                  const __grid_constant__ StepView step) {
  __shared__ KeyChunk shared;
  __shared__ float systems[kMostPrepareWarps][kChunkTokens][kChunkTokens + 1];
  const StateChunk chunk = step.state_chunks[blockIdx.x];
  const int group = stage.shape.group();
  const int first_head = blockIdx.y * group;
  const int warps = blockDim.x / kWarpSize;
  KeyChunk& keys = stage.key_chunks[blockIdx.x * stage.shape.key_heads + blockIdx.y];
  ValueChunk* values = stage.value_chunks + blockIdx.x * stage.shape.value_heads + first_head;

  wait_for_earlier_kernels();
  // q, k, each v, a, b.
  for (int item = warp_id(); item < group + 4; item += warps) {
    if (item >= group + 2) {
      read_gates({stage, first_head}, kDeltaA + item - group - 2, chunk, values);
      continue;
    }
    const int input = min(item, int{kDeltaV});
    const int member = item - input;
    auto& matrix = input == kDeltaQ ? keys.queries : input == kDeltaK ? keys.keys : values[member].values;
    clear_padding(matrix);
    convolve_chunk({stage, first_head + member}, input, step, chunk, [&](int token, uint2 halves) {
      const auto put = [&](uint16_t* row) { reinterpret_cast<uint2*>(row)[lane_id()] = halves; };
      put(matrix[token]);
      if (input != kDeltaV) put(input == kDeltaQ ? shared.queries[token] : shared.keys[token]);
    });
  }
  __syncthreads();
  for (int member = warp_id(); member < group; member += warps) {
    solve_chunk({stage, first_head + member}, chunk.rows(), shared, values[member], systems[warp_id()]);
  }
}

/// One warp's 16 value channels of a state, transposed, as MMA results.
class StateStrip {
 public:
  __device__ __forceinline__ StateStrip(HeadState& state, bool fresh, int channel) : state_(state), channel_(channel) {
    for_each_pair([&](int value, int key, float2& own) {
      own = fresh ? float2{} : reinterpret_cast<const float2&>(state_.matrix[value][key]);
    });
  }

  __device__ __forceinline__ void store() {
    for_each_pair([&](int value, int key, float2& own) { reinterpret_cast<float2&>(state_.matrix[value][key]) = own; });
  }

  __device__ __forceinline__ void replay(int index) {
    const LoggedToken& token = state_.log[index % kRewindTokens];
    for_each_pair([&](int value, int key, float2& own) {
      own = {fmaf(token.key[key], token.delta[value], own.x * token.decay),
             fmaf(token.key[key + 1], token.delta[value], own.y * token.decay)};
    });
  }

  /// Moves the state past a chunk, and gives the chunk's results as [channel][token].
  __device__ __forceinline__ void advance(const KeyChunk& keys, const ValueChunk& values, Square& mixed) {
    Square errors = {};
#pragma unroll
    for (int i = 0; i < kMaxDeltaDim / 16; ++i) {
      const uint4 state = as_operand(sums_[2 * i], sums_[2 * i + 1]);
      multiply_tokens(errors, state, keys.keys, 16 * i);
      multiply_tokens(mixed, state, keys.queries, 16 * i);
    }
    const uint4 v = load_matrices<true>(tokens_last(values.values, channel_));
    const float4 wanted[2] = {unpack_halves({v.x, v.y}), unpack_halves({v.z, v.w})};
#pragma unroll
    for (int item = 0; item < 8; ++item) {
      const float decay = values.since_start[square_column(item)];
      float& error = errors[item / 4][item % 4];
      error = channel_of(wanted[item / 4], item % 4) - decay * error;
      mixed[item / 4][item % 4] *= decay;
    }
    Square deltas = {};
    multiply_tokens(deltas, as_operand(errors[0], errors[1]), values.solve);
    multiply_tokens(mixed, as_operand(deltas[0], deltas[1]), values.mix);

#pragma unroll
    for (int item = 0; item < 8; ++item) deltas[item / 4][item % 4] *= values.until_end[square_column(item)];
    const uint4 lasting = as_operand(deltas[0], deltas[1]);
    const float decay = values.since_start[kChunkTokens - 1];
    for_each_pair([&](int, int, float2& own) { own = {own.x * decay, own.y * decay}; });
#pragma unroll
    for (int i = 0; i < kMaxDeltaDim / 16; ++i) {
      const uint4 k = load_matrices<true>(columns_last(keys.keys, 16 * i));
      mma(sums_[2 * i], lasting, k.x, k.y);
      mma(sums_[2 * i + 1], lasting, k.z, k.w);
    }
  }

 private:
  template <class Use>
  __device__ __forceinline__ void for_each_pair(const Use& use) {
#pragma unroll
    for (int i = 0; i < kMaxDeltaDim / 2; i += 2) {
      float2 own = {sums_[i / 4][i % 4], sums_[i / 4][i % 4 + 1]};
      use(channel_ + square_row(i), square_column(i), own);
      sums_[i / 4][i % 4] = own.x;
      sums_[i / 4][i % 4 + 1] = own.y;
    }
  }

  HeadState& state_;
  int channel_;
  float sums_[kMaxDeltaDim / 8][4] = {};
};

template <class T>
__device__ __forceinline__ void fetch(T& to, const T& from) {
  for (int i = threadIdx.x; i < sizeof(T) / 16; i += kThreads) {
    copy_async(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i);
  }
}

/// The grid is (strips of a state / kWarps, value heads, long runs). It leaves results for finish_kernel.
__global__ __launch_bounds__(kThreads) void scan_kernel(const __grid_constant__ DeltaStage stage,
                                                        const __grid_constant__ StepView step) {
  constexpr int kSlots = 3;
  __shared__ KeyChunk keys[kSlots];
  __shared__ ValueChunk values[kSlots];
  const DeltaShape& shape = stage.shape;
  const DeltaHead head = {stage, static_cast<int>(blockIdx.y)};
  const StateRun run = step.long_runs[blockIdx.z];
  const Row& first = step.rows[run.first_row];
  const int chunks = ceil_div(run.rows, kChunkTokens);
  const auto fetch_chunk = [&](int chunk) {
    if (chunk < chunks) {
      fetch(keys[chunk % kSlots], stage.key_chunks[(run.first_chunk + chunk) * shape.key_heads + head.key_head]);
      fetch(values[chunk % kSlots], stage.value_chunks[(run.first_chunk + chunk) * shape.value_heads + head.head]);
    }
    close_copy_batch();
  };
  wait_for_earlier_kernels();
  for (int chunk = 0; chunk < kSlots - 1; ++chunk) fetch_chunk(chunk);

  const int channel = 16 * (blockIdx.x * kWarps + warp_id());
  StateStrip strip(head.state(first.slot), run.folded == 0, channel);
  for (int index = run.folded; index < first.index; ++index) strip.replay(index);
  float* out =
      stage.out + static_cast<size_t>(run.first_row) * stage.out_stride + head.head * shape.value_dim + channel;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    wait_for_copy_batches<kSlots - 2>();
    __syncthreads();
    fetch_chunk(chunk + kSlots - 1);
    Square mixed = {};
    strip.advance(keys[chunk % kSlots], values[chunk % kSlots], mixed);
#pragma unroll
    for (int item = 0; item < 8; ++item) {
      const int row = chunk * kChunkTokens + square_column(item);
      if (row >= run.rows || channel + square_row(item) >= shape.value_dim) continue;
      out[static_cast<size_t>(row) * stage.out_stride + square_row(item)] = mixed[item / 4][item % 4];
    }
  }
  strip.store();
}

/// The grid is (value heads / kWarps, tokens of a chunk, chunks). It also keeps what the next convolution needs.
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ DeltaStage stage,
                                                          const __grid_constant__ StepView step) {
  const StateChunk chunk = step.state_chunks[blockIdx.z];
  const int row = chunk.first_row + blockIdx.y;
  const DeltaHead head = {stage, static_cast<int>(blockIdx.x * kWarps + warp_id())};
  wait_for_earlier_kernels();
  if (row >= chunk.run_end || head.head >= stage.shape.value_heads) return;
  const float* own = stage.out + static_cast<size_t>(row) * stage.out_stride + head.head * stage.shape.value_dim;
  const float4 mixed = 4 * lane_id() < stage.shape.value_dim ? load_activations(own, 0) : float4{};
  head.finish(mixed, head.read<2>(kDeltaZ, row), head.norm_weight(), row);
  if (row < chunk.run_end - kEarlierTaps) return;
  for (int input = 0; input < kConvInputs; ++input) {
    if (head.keeps(input))
      *head.kept_input(input, step.rows[row].slot, step.rows[row].index) = head.read<2>(input, row);
  }
}

__global__ __launch_bounds__(kStepThreads, 1) void recurrent_kernel(const __grid_constant__ DeltaStage stage,
                                                                    const __grid_constant__ StepView step) {
  __shared__ RecurrentScratch<kRewindTokens> scratch;
  WaitOnce wait([] { wait_for_earlier_kernels(); });
  if (step.counts->long_runs > 0) wait();  // They write states too.
  for (int task = blockIdx.x; task < count_recurrent_tasks(stage, step); task += gridDim.x) {
    run_recurrent_task(stage, step, task, scratch, wait);
  }
  wait();
}

}  // namespace

void launch(const DeltaStage& stage, const TiledLaunch& on) {
  const DeltaShape& shape = stage.shape;
  if (const int chunks = on.counts.state_chunks; chunks > 0) {
    const int warps = std::min(shape.group() + 4, kMostPrepareWarps);
    launch_early(chunk_kernel, {dim3(chunks, shape.key_heads), warps * kWarpSize}, on, stage, on.step);
    LaunchShape strips(dim3(kMaxDeltaDim / 16 / kWarps, shape.value_heads, on.counts.long_runs), kThreads);
    strips.starts_early = false;
    launch_early(scan_kernel, strips, on, stage, on.step);
    const dim3 heads(ceil_div(shape.value_heads, kWarps), kChunkTokens, chunks);
    launch_early(finish_kernel, {heads, kThreads}, on, stage, on.step);
  }
  if (on.counts.short_runs > 0)
    launch_early(recurrent_kernel, {on.gpu.multiprocessors, kStepThreads}, on, stage, on.step);
}

}  // namespace trelliq::cuda
