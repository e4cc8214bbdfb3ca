#pragma once

#include <utility>

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/vector_math.hpp"

namespace trelliq::cpu {

template <class Isa>
struct AlgebraKernels {
  using V = VectorMath<Isa>;
  using Floats = typename V::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kRows = Isa::kRowsAtOnce;

  static void multiply_strips(const StripProduct& product) {
    Floats sums[kRows][2] = {};
    const float* a = product.a;
    for (const float* b = product.b; b < product.b + 2 * kLanes * product.depth; b += 2 * kLanes, a += kRows) {
      const Floats left = V::load(b);
      const Floats right = V::load(b + kLanes);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        sums[row][0] = V::fma(V::splat(a[row]), left, sums[row][0]);
        sums[row][1] = V::fma(V::splat(a[row]), right, sums[row][1]);
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      float* out = product.out + row * product.stride;
      V::store(out, V::fma(V::splat(product.scale), sums[row][0], V::load(out)));
      V::store(out + kLanes, V::fma(V::splat(product.scale), sums[row][1], V::load(out + kLanes)));
    }
  }

  /// Each value 2^kBits times over.
  template <int kBits, int... kLane>
  static TRELLIQ_INLINE Floats repeated(const float* values, std::integer_sequence<int, kLane...> /*lanes*/) {
    if constexpr (1 << kBits >= kLanes) return V::splat(*values);
    const Floats loaded = V::load(values);
    return __builtin_shufflevector(loaded, loaded, (kLane >> kBits)...);
  }

  // Roofline: three instructions for each vector of the 65,536 states, whose weights come from the L2 cache.
  template <int kBits>
  static void advance(const TrellisStep& step) {
    constexpr int kVectors = kOverlapsAtOnce / kLanes;
    const int overlaps = exl3::kStates >> step.next_bits;
    const std::int64_t way_stride = overlaps >> step.bits;
    const Floats target = V::splat(step.target);
    const float* weights = step.weights;
    for (int first = 0; first < overlaps; first += kOverlapsAtOnce) {
      Floats best[kVectors];
      const float* before[kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        best[i] = V::splat(kUnreachable);
        before[i] = step.before + ((first + i * kLanes) >> step.bits);
      }
      for (std::int64_t way = 0; way < exl3::kStates >> step.bits; way += way_stride, weights += kOverlapsAtOnce) {
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) {
          const Floats error = V::load(weights + i * kLanes) - target;
          const Floats cost =
              V::fma(error, error, repeated<kBits>(before[i] + way, std::make_integer_sequence<int, kLanes>()));
          best[i] = cost < best[i] ? cost : best[i];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) V::store(step.after + first + i * kLanes, best[i]);
    }
  }

  static void trellis_step(const TrellisStep& step) {
    if (step.bits == 1) return advance<1>(step);
    if (step.bits == 2) return advance<2>(step);
    return step.bits == 3 ? advance<3>(step) : advance<4>(step);
  }
};

}  // namespace trelliq::cpu
