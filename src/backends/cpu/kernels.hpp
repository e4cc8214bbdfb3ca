#pragma once

// The CPU's inner loops, compiled once for each instruction set from kernels_impl.hpp.

#include <cstddef>
#include <cstdint>

#include "backends/cache_format.hpp"
#include "checkpoint/exl3.hpp"
#include "core/dtype.hpp"
#include "models/spec.hpp"
#include "models/tower_ops.hpp"

namespace trelliq::cpu {

/// sums += x @ weights, for one 128x128 block of a PackedMatrix. Each sum takes its terms in the order of the inputs,
/// so a row's result doesn't depend on the other rows.
struct BlockProduct {
  const std::byte* weights;
  exl3::Scramble scramble;  ///< Of a trellis.
  const float* x;           ///< [rows][128]
  float* sums;              ///< [rows][128], in the packed order of the outputs.
  int rows;
};
using MultiplyBlock = void (*)(const BlockProduct&);

constexpr int kQueriesAtOnce = 4;

struct Query {
  float* values;  ///< Scaled, normed and rotated. The result replaces them.
  int first;      ///< The cache indices that it sees, inclusive.
  int last;
};

/// Attention for up to kQueriesAtOnce queries of one sequence that share a key and value head.
struct AttentionJob {
  const Query* queries;
  int count;
  CacheFormat format;
  const std::byte* keys;  ///< This head's, in page 0.
  const std::byte* values;
  std::int64_t page_bytes;
  const int* pages;
  int padded_dim;  ///< A multiple of 32, and the size of each query and its result.
};

constexpr int kPatchQueries = 64;

/// Attention for up to kPatchQueries queries of one head that all see the same keys. Each array is [count][head_dim].
struct PatchAttentionJob {
  float* queries;  ///< Scaled and rotated. The results replace them.
  int query_count;
  const float* keys;
  const float* values;
  int key_count;
  int head_dim;
};

constexpr int kDeltaPanel = 32;

/// One token's update of a delta net's head: matrix = matrix * decay + outer(key, delta).
struct DeltaToken {
  float* matrix;  ///< [padded_values / kDeltaPanel][key_dim][kDeltaPanel]
  int key_dim;
  int padded_values;
  const float* key;
  float* delta;  ///< A step writes it, and a replay reads it.
  float decay;
};

/// For delta = strength * (values - key @ matrix * decay).
struct DeltaInputs {
  const float* query;
  float strength;
  float* values;  ///< Padded with zeros. They are replaced by query @ the updated matrix.
};

/// out += scale * a @ b, for Kernels::strip_rows rows and two vectors of columns.
struct StripProduct {
  const float* a;  ///< [depth][strip_rows]
  const float* b;  ///< [depth][2 * lanes]
  int depth;
  float scale;
  float* out;
  std::int64_t stride;
};

constexpr int kOverlapsAtOnce = 64;
constexpr float kUnreachable = 1e30F;

/// One position of a Viterbi search. Over the states s whose low 16 - next_bits bits are t:
///   after[t] = min(before[s >> bits] + (weight(s) - target)^2)
struct TrellisStep {
  const float* weights;  ///< [t / kOverlapsAtOnce][the top `next_bits` of s][t % kOverlapsAtOnce]
  const float* before;
  float* after;
  float target;
  int bits;
  int next_bits;
};

struct Kernels {
  const char* name;
  int lanes;
  int strip_rows;
  MultiplyBlock (*trellis_product)(exl3::Format format);
  MultiplyBlock (*dense_product)(DType type);
  /// The orthonormal transform of 128 values, in place.
  void (*hadamard)(float* block);
  /// `count` is a multiple of 128. Without `up`, it only activates.
  void (*gate)(Activation activation, const float* gate, const float* up, float* out, int count);
  void (*attend)(const AttentionJob& job);
  void (*attend_patches)(const PatchAttentionJob& job);
  void (*delta_step)(const DeltaToken& token, const DeltaInputs& inputs);
  void (*delta_replay)(const DeltaToken& token);
  void (*multiply_strips)(const StripProduct& product);
  void (*trellis_step)(const TrellisStep& step);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace trelliq::cpu
