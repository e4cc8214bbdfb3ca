#pragma once

#include "backends/cpu/algebra_kernels.hpp"
#include "backends/cpu/attention_kernel.hpp"
#include "backends/cpu/delta_kernel.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/patch_attention_kernel.hpp"
#include "backends/cpu/product_kernels.hpp"

namespace trelliq::cpu {

// Pairing neighbours and sending sums to the first half and differences to the second, seven times over, gives the
// Sylvester order. Every round has the same shape, which compilers vectorize.
template <class Isa>
void hadamard(float* block) {
  constexpr int kHalf = exl3::kBlock / 2;
  float other[exl3::kBlock];
  const auto round = [](const float* __restrict from, float* __restrict to) {
    for (int i = 0; i < kHalf; ++i) {
      to[i] = from[2 * i] + from[2 * i + 1];
      to[kHalf + i] = from[2 * i] - from[2 * i + 1];
    }
  };
  round(block, other);
  for (int twice = 0; twice < 3; ++twice) {
    round(other, block);
    round(block, other);
  }
  for (int i = 0; i < exl3::kBlock; ++i) block[i] = other[i] * exl3::kHadamardScale;
}

template <class Isa>
TRELLIQ_INLINE typename Isa::Floats activated(Activation activation, typename Isa::Floats x) {
  using V = VectorMath<Isa>;
  if (activation != Activation::kGeluErf) {
    // These two are x * sigmoid(slope).
    const auto slope = activation == Activation::kSilu ? x : x * (kGeluLinear + kGeluCubic * x * x);
    return x / (1 + V::exp(-slope));
  }
  // The normal distribution's tail beyond |x|, to within 7.5e-8: formula 26.2.17 of Abramowitz and Stegun.
  const auto t = 1 / (1 + 0.2316419F * V::max(x, -x));
  const auto series =
      t * (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const auto tail = 0.398942280F * V::exp(-0.5F * x * x) * series;
  return x * (x < 0 ? tail : 1 - tail);
}

template <class Isa>
void gate(Activation activation, const float* gate, const float* up, float* out, int count) {
  using V = VectorMath<Isa>;
  for (int i = 0; i < count; i += Isa::kLanes) {
    const auto value = activated<Isa>(activation, V::load(gate + i));
    V::store(out + i, up == nullptr ? value : value * V::load(up + i));
  }
}

template <class Isa>
constexpr Kernels make_kernels(const char* name) noexcept {
  return {.name = name,
          .lanes = Isa::kLanes,
          .strip_rows = Isa::kRowsAtOnce,
          .trellis_product = ProductKernels<Isa>::trellis_product,
          .dense_product = ProductKernels<Isa>::dense_product,
          .hadamard = hadamard<Isa>,
          .gate = gate<Isa>,
          .attend = AttentionKernel<Isa, kQueriesAtOnce>::run,
          .attend_patches = PatchAttentionKernel<Isa>::run,
          .delta_step = DeltaKernel<Isa>::step,
          .delta_replay = DeltaKernel<Isa>::replay,
          .multiply_strips = AlgebraKernels<Isa>::multiply_strips,
          .trellis_step = AlgebraKernels<Isa>::trellis_step};
}

}  // namespace trelliq::cpu
