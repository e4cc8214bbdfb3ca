#pragma once

// What happens to a head of q, k or v before attention, as a function of one warp.

#include "backends/cuda/cache_codec.cuh"
#include "backends/cuda/row_stages.cuh"

namespace trelliq::cuda {

__device__ __forceinline__ int page_of(const AttentionStage& stage, const StepView& step, const Row& row, int index) {
  return __ldg(step.pages + row.table(stage.pool) + index / kPageTokens);
}

enum class HeadKind : int { kQuery, kKey, kValue };

/// Finishes, norms and rotates a head. A query goes to `query_out` as kDim halves, and the others to the cache.
/// `scratch` is this warp's own kDim floats.
template <class Head, int kEagerParts>
__device__ __forceinline__ void prepare_head(const AttentionStage& stage, const StepView& step, HeadKind kind, int row,
                                             int head, float* scratch, uint16_t* query_out) {
  constexpr int kPerLane = Head::kDim / kWarpSize;
  const int head_dim = stage.partials.shape.head_dim;
  const Source& source = kind == HeadKind::kQuery ? stage.q : kind == HeadKind::kKey ? stage.k : stage.v;
  const HeadNorm& norm = kind == HeadKind::kQuery ? stage.q_norm : stage.k_norm;
  const bool normed = kind != HeadKind::kValue && norm.weight != nullptr;
  const int pairs = kind == HeadKind::kValue ? 0 : stage.pairs;
  const Row& own = step.rows[row];
  const int page = page_of(stage, step, own, own.index);

  float weight[kPerLane];
  float2 rotation[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int channel = lane_id() + i * kWarpSize;
    weight[i] = normed && channel < head_dim ? __ldg(norm.weight + channel) : 1;
    const auto* rotations = reinterpret_cast<const float2*>(stage.rotations + row * stage.rotation_stride);
    rotation[i] =
        channel < 2 * pairs ? __ldcg(rotations + (channel < pairs ? channel : channel - pairs)) : float2{1, 0};
  }

  // Heads needn't line up with blocks.
  const int first = head * (kind == HeadKind::kQuery ? stage.q_stride : head_dim);
  float squares = 0;
  __syncwarp();
  for (int block = first / kBlock; block * kBlock < first + head_dim; ++block) {
    const float4 v = SourceRead<kEagerParts>(source, row, block).finish();
    const int channel = block * kBlock + 4 * lane_id() - first;
    if (channel < 0 || channel >= head_dim) continue;
    reinterpret_cast<float4&>(scratch[channel]) = v;
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  __syncwarp();
  if (normed) {
    const float factor = rsqrtf(warp_sum(squares) / head_dim + norm.eps);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) scratch[lane_id() + i * kWarpSize] *= factor * weight[i];
    __syncwarp();
  }

  const float growth = kind == HeadKind::kQuery ? stage.growth.at(own.position) : 1;
  float values[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int channel = lane_id() + i * kWarpSize;
    values[i] = channel < head_dim ? scratch[channel] * rotation[i].x : 0;
    if (channel < 2 * pairs) {
      values[i] += (channel < pairs ? -scratch[channel + pairs] : scratch[channel - pairs]) * rotation[i].y;
    }
    if constexpr (Head::kRotated) values[i] = rotate_group(values[i]);
    if (kind == HeadKind::kQuery) query_out[channel] = static_cast<uint16_t>(pack_halves(values[i] * growth, 0));
  }
  if (kind == HeadKind::kQuery) return;
  CachedSide<Head>(stage, page, head, kind == HeadKind::kValue).store(own.index % kPageTokens, values);
}

/// The whole grid runs the stage, a warp to each head. `scratch` has room for each warp of a thread block.
template <class Head>
__device__ __forceinline__ void append_heads(const AttentionStage& stage, const StepView& step,
                                             float (*scratch)[kMaxHeadDim]) {
  for_each_item(step.counts->rows, 2 * stage.partials.shape.kv_heads, [&](int row, int item) {
    const HeadKind kind = item % 2 == 0 ? HeadKind::kKey : HeadKind::kValue;
    prepare_head<Head, 2>(stage, step, kind, row, item / 2, scratch[warp_id()], nullptr);
  });
}

}  // namespace trelliq::cuda
