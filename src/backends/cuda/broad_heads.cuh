#pragma once

// What happens to broad heads before attention, and how their keys are found and scored.

#include "backends/cuda/heads.cuh"

namespace trelliq::cuda {

/// One head's keys, or its values, in all pages.
template <class Head>
class BroadSide {
 public:
  __device__ __forceinline__ BroadSide(const BroadHeads& heads, int kv_head, bool values) : dim_(heads.padded_dim()) {
    const AttentionStage& stage = heads.attention;
    const CacheFormat format = CachedSide<Head>::format_of(stage);
    const int key_bytes = format.side_bytes(format.key_bits, dim_);
    const size_t head_bytes = heads.keys_only ? key_bytes : format.head_bytes(dim_);
    const bool second = values && !heads.keys_only;
    bits_ = second ? format.value_bits : format.key_bits;
    first_ = stage.cache + kv_head * head_bytes + (second ? key_bytes : 0);
    page_bytes_ = stage.partials.shape.kv_heads * head_bytes;
  }

  [[nodiscard]] __device__ __forceinline__ int dim() const { return dim_; }

  /// For a place that place_of() gave.
  __device__ __forceinline__ CachedSide<Head> page_at(unsigned place) const {
    return {first_ + place / kPageTokens * page_bytes_, bits_, dim_};
  }

  /// As CachedSide's, but with zeros beyond the head.
  __device__ __forceinline__ uint4 load(unsigned place, int channel) const {
    return channel < dim_ ? page_at(place).load(place % kPageTokens, channel) : uint4{};
  }

  __device__ __forceinline__ uint4 decode(uint4 raw, int channel) const { return page_at(0).decode(raw, channel); }

 private:
  int dim_;
  int bits_;
  std::byte* first_;
  size_t page_bytes_;
};

/// Where a key of a row's sequence lies among all the tokens of the cache.
__device__ __forceinline__ unsigned place_of(const BroadHeads& heads, const StepView& step, int row, unsigned key) {
  return page_of(heads.attention, step, step.rows[row], key) * unsigned{kPageTokens} + key % kPageTokens;
}

/// A warp scores 16 keys for 16 heads. Lane 4g + t gives the places of keys g and g + 8, and those heads' queries.
/// Its scores[half][2 * side + i] is then head 8 * side + g's, for key 8 * half + 2t + i.
template <class Head>
__device__ __forceinline__ void score_cached_keys(const BroadSide<Head>& keys, const unsigned (&places)[2],
                                                  const uint16_t* const (&queries)[2], float (&scores)[2][4]) {
  constexpr int kInFlight = Head::kKind == CacheKind::kHalves ? 3 : 2;  // Codes need registers for their addresses.
  const int own = lane_id() % 4 * 8;
#pragma unroll 1
  for (int first = 0; first < keys.dim(); first += kInFlight * kGroupChannels) {
    uint4 raw[kInFlight][2];
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i)
      raw[i / 2][i % 2] = keys.load(places[i % 2], first + i / 2 * kGroupChannels + own);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = first + i * kGroupChannels;
      if (group >= keys.dim()) break;
      const uint4 low = reinterpret_cast<const uint4&>(queries[0][group + own]);
      const uint4 high = reinterpret_cast<const uint4&>(queries[1][group + own]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 key = keys.decode(raw[i][half], own);
        mma(scores[half], {low.x, high.x, low.y, high.y}, key.x, key.y);
        mma(scores[half], {low.z, high.z, low.w, high.w}, key.z, key.w);
      }
    }
  }
}

/// One warp copies a head, which may start anywhere, and pads it with zeros.
__device__ __forceinline__ void read_head(const BroadHeads& heads, const Source& source, int row, int first,
                                          float* values) {
#pragma unroll 1
  for (int block = first / kBlock; block * kBlock < first + heads.dim; ++block) {
    for_own_channels(SourceRead<4>(source, row, block).read(), block, first, heads.dim,
                     [&](int channel, float value) { values[channel] = value; });
  }
  if (const int channel = heads.dim + lane_id(); channel < heads.padded_dim()) values[channel] = 0;
}

__device__ __forceinline__ void rotate_pairs(const AttentionStage& stage, int row, float* values) {
  const auto* rotations = reinterpret_cast<const float2*>(stage.rotations + row * stage.rotation_stride);
  const bool adjacent = stage.pairing == Pairing::kAdjacent;
#pragma unroll 2
  for (int pair = lane_id(); pair < stage.pairs; pair += kWarpSize) {
    const float2 rotation = load_popular(rotations + pair);
    float& first = values[adjacent ? 2 * pair : pair];
    float& second = values[adjacent ? 2 * pair + 1 : pair + stage.pairs];
    const float turned = first * rotation.x - second * rotation.y;
    second = second * rotation.x + first * rotation.y;
    first = turned;
  }
}

/// As HeadWork, for one of BroadHeads::count(). `values` is the warp's own.
__device__ __forceinline__ void prepare_head(const BroadHeads& heads, const StepView& step, int row, int item,
                                             float* values) {
  const AttentionStage& stage = heads.attention;
  const int cached = item - heads.query_heads();
  const int kv_head = cached % stage.partials.shape.kv_heads;
  const bool is_query = cached < 0;
  const bool is_value = cached >= stage.partials.shape.kv_heads;
  __syncwarp();
  read_head(heads,
            is_query   ? stage.q
            : is_value ? stage.v
                       : stage.k,
            row, is_query ? item * stage.q_stride : kv_head * heads.dim, values);
  __syncwarp();
  if (!is_value) {
    const HeadNorm& norm = is_query ? stage.q_norm : stage.k_norm;
    if (norm.weight != nullptr) norm_head({norm.weight, nullptr, norm.eps}, 0, values, heads.normed_dim);
    __syncwarp();
    rotate_pairs(stage, row, values + heads.first_rotated);
    __syncwarp();
  }
  const int dim = heads.padded_dim();
  const auto group = [&](int i) {
    const float value = values[i * kWarpSize + lane_id()];
    return stage.format.kind == CacheKind::kIntegers ? rotate_group(value) : value;
  };
  if (is_query) {
    uint16_t* query = stage.queries + (static_cast<size_t>(row) * heads.query_heads() + item) * dim;
    const float growth = stage.growth.at(step.rows[row].position);
#pragma unroll 1
    for (int i = 0; i * kWarpSize < dim; ++i)
      query[i * kWarpSize + lane_id()] = static_cast<uint16_t>(pack_halves(group(i) * growth, 0));
    return;
  }
  const unsigned place = place_of(heads, step, row, step.rows[row].index);
  with_cache_kind<kAnyDim>(stage.format.kind, [&]<class Head>(Head) {
    BroadSide<Head>(heads, kv_head, is_value).page_at(place).store(place % kPageTokens, group);
  });
}

/// The warps that there is scratch for.
constexpr int kBroadHeadWarps = kScratchBytes / sizeof(float[kBroadestHead]);

__device__ __forceinline__ void run_stage(const BroadHeadsStage& stage, const StepView& step, Scratch& scratch) {
  if (warp_id() >= kBroadHeadWarps) return;
  float* values = scratch.as<float[kBroadHeadWarps][kBroadestHead]>()[warp_id()];
  for_each_item(
      step.counts->rows, stage.heads.count(),
      [&](int row, int item) { prepare_head(stage.heads, step, row, item, values); }, kBroadHeadWarps);
}

}  // namespace trelliq::cuda
