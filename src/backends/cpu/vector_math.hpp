#pragma once

// Arithmetic on an instruction set's registers. `Isa` gives the vector types `Floats`, `Word` (unsigned) and `Ints`,
// `kLanes`, `kRowsAtOnce`, and the few operations that the compiler's vector extensions lack.
//
// Everything in this header and in kernels_impl.hpp is a template on Isa, and they call no vectorizable library
// function: the linker keeps one copy of an inline function, and might keep the one built for AVX-512.

#include <cstdint>

#include "backends/run_pair.hpp"

namespace trelliq::cpu {

template <class Isa>
struct VectorMath : Isa {
  using Floats = typename Isa::Floats;
  using Word = typename Isa::Word;
  using Ints = typename Isa::Ints;

  template <class Vector = Floats>
  static TRELLIQ_INLINE Vector load(const void* from) {
    Vector vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
  }

  static TRELLIQ_INLINE void store(float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }
  static TRELLIQ_INLINE Floats splat(float value) { return value - Floats{}; }
  static TRELLIQ_INLINE Floats from_bits(Word bits) { return __builtin_bit_cast(Floats, bits); }
  static TRELLIQ_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

  static TRELLIQ_INLINE Word window(Word earlier, Word word, int shift) {
    return (shift <= 16 ? word >> shift : word >> shift | earlier << (32 - shift)) & 0xFFFF;
  }

  /// An fp16 number in each word's upper half, whose exponent is known to be normal.
  static TRELLIQ_INLINE Floats from_normal_half(Word bits) {
    const Word spread = __builtin_bit_cast(Word, __builtin_bit_cast(Ints, bits) >> 3) & 0x8FFFE000;
    return from_bits(spread + (112U << 23));
  }

  /// To about 2 units in the last place. It gives 0 below -87, and keeps NaN.
  static TRELLIQ_INLINE Floats exp(Floats x) {
    x = x > 88 ? splat(88) : x;
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
    const Floats rounded = Isa::fma(x, splat(1.44269504F), splat(kRounder));
    const Floats twos = rounded - kRounder;
    // ln 2 in two parts, the first short enough to multiply exactly.
    const Floats rest = Isa::fma(twos, splat(2.12194440e-4F), Isa::fma(twos, splat(-0.693359375F), x));
    Floats series = splat(1.0F / 720);
    series = Isa::fma(series, rest, splat(1.0F / 120));
    series = Isa::fma(series, rest, splat(1.0F / 24));
    series = Isa::fma(series, rest, splat(1.0F / 6));
    series = Isa::fma(series, rest, splat(0.5F));
    series = Isa::fma(series, rest, splat(1));
    series = Isa::fma(series, rest, splat(1));
    const Floats result = series * from_bits((__builtin_bit_cast(Word, rounded) + 127) << 23);
    return x < -87 ? Floats{} : result;
  }
};

}  // namespace trelliq::cpu
