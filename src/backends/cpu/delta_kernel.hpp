#pragma once

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/vector_math.hpp"

namespace trelliq::cpu {

/// The delta rule for one token of one head. The matrix's columns don't interact, so it is taken a panel at a time,
/// which stays in the L1 cache between the two passes over it, and nothing is summed across lanes.
template <class Isa>
struct DeltaKernel {
  using V = VectorMath<Isa>;
  using Floats = typename V::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kVectors = kDeltaPanel / kLanes;

  static void step(const DeltaToken& token, const DeltaInputs& inputs) {
    for (int first = 0; first < token.padded_values; first += kDeltaPanel) {
      const float* row = token.matrix + first * token.key_dim;
      Floats known[kVectors] = {};
      for (int i = 0; i < token.key_dim; ++i, row += kDeltaPanel) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          known[v] = V::fma(V::splat(token.key[i]), V::load(row + v * kLanes), known[v]);
      }
      for (int v = 0; v < kVectors; ++v) {
        const int at = first + v * kLanes;
        V::store(token.delta + at, (V::load(inputs.values + at) - known[v] * token.decay) * inputs.strength);
      }
      update<true>(token, first, inputs.query, inputs.values + first);
    }
  }

  static void replay(const DeltaToken& token) {
    for (int first = 0; first < token.padded_values; first += kDeltaPanel)
      update<false>(token, first, nullptr, nullptr);
  }

  /// A step and its replay share this, and so leave the same bits.
  template <bool kRead>
  static TRELLIQ_INLINE void update(const DeltaToken& token, int first, const float* query, float* out) {
    Floats delta[kVectors];
    Floats sums[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) delta[v] = V::load(token.delta + first + v * kLanes);
    const Floats decay = V::splat(token.decay);
    const float* key = token.key;
    const int key_dim = token.key_dim;
    float* row = token.matrix + first * key_dim;
    for (int i = 0; i < key_dim; ++i, row += kDeltaPanel) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats updated = V::fma(V::splat(key[i]), delta[v], V::load(row + v * kLanes) * decay);
        V::store(row + v * kLanes, updated);
        if constexpr (kRead) sums[v] = V::fma(V::splat(query[i]), updated, sums[v]);
      }
    }
    if constexpr (kRead) {
      for (int v = 0; v < kVectors; ++v) V::store(out + v * kLanes, sums[v]);
    }
  }
};

}  // namespace trelliq::cpu
