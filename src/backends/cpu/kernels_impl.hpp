#pragma once

#include "backends/cpu/attention_kernel.hpp"
#include "backends/cpu/delta_kernel.hpp"
#include "backends/cpu/kernels.hpp"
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
void gate(Activation activation, const float* gate, const float* up, float* out, int count) {
  using V = VectorMath<Isa>;
  for (int i = 0; i < count; i += Isa::kLanes) {
    // Both activations are x * sigmoid(slope).
    const auto x = V::load(gate + i);
    const auto slope = activation == Activation::kSilu ? x : x * (kGeluLinear + kGeluCubic * x * x);
    V::store(out + i, x / (1 + V::exp(-slope)) * V::load(up + i));
  }
}

template <class Isa>
constexpr Kernels make_kernels(const char* name) noexcept {
  return {.name = name,
          .lanes = Isa::kLanes,
          .trellis_product = ProductKernels<Isa>::trellis_product,
          .dense_product = ProductKernels<Isa>::dense_product,
          .hadamard = hadamard<Isa>,
          .gate = gate<Isa>,
          .attend = AttentionKernel<Isa, kQueriesAtOnce>::run,
          .delta_step = DeltaKernel<Isa>::step,
          .delta_replay = DeltaKernel<Isa>::replay};
}

}  // namespace trelliq::cpu
