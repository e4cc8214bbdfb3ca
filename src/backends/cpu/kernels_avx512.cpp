#include <immintrin.h>

#include "backends/cpu/kernels_impl.hpp"

namespace trelliq::cpu {
namespace {

/// The intrinsics take a full mask because GCC 12 warns about its own unmasked ones.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRowsAtOnce = 12;
  static constexpr __mmask16 kAll = 0xFFFF;
  using Floats = float __attribute__((vector_size(64)));
  using Word = std::uint32_t __attribute__((vector_size(64)));
  using Ints = std::int32_t __attribute__((vector_size(64)));

  static TRELLIQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static TRELLIQ_INLINE Word from_previous_run(Word word) {
    const __m512i previous = _mm512_setr_epi32(7, 0, 1, 2, 3, 4, 5, 6, 15, 8, 9, 10, 11, 12, 13, 14);
    return Word(_mm512_maskz_permutexvar_epi32(kAll, previous, __m512i(word)));
  }

  static TRELLIQ_INLINE Ints sum_bytes(Word word) {
    return Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(word), _mm512_set1_epi8(1)), _mm512_set1_epi16(1)));
  }

  static TRELLIQ_INLINE Word load_shorts(const void* from) {
    return Word(_mm512_maskz_cvtepu16_epi32(kAll, _mm256_loadu_si256(static_cast<const __m256i*>(from))));
  }

  static TRELLIQ_INLINE Floats load_halves(const void* from) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
  }
};

struct Avx512Vnni : Avx512 {
  // In assembly, so that the compiler isn't free to use VNNI elsewhere in this file.
  static TRELLIQ_INLINE Ints sum_bytes(Word word) {
    Ints sums = {};
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(word), "v"(_mm512_set1_epi8(1)));
    return sums;
  }
};

MultiplyBlock trellis_product(exl3::Format format) {
  if (format.codebook == exl3::Codebook::kMul1 && __builtin_cpu_supports("avx512vnni")) {
    return ProductKernels<Avx512Vnni>::at_rate<exl3::Codebook::kMul1>(format.half_bits);
  }
  return ProductKernels<Avx512>::trellis_product(format);
}

}  // namespace

constinit const Kernels kAvx512Kernels = []() noexcept {
  Kernels kernels = make_kernels<Avx512>("avx512");
  kernels.trellis_product = trellis_product;
  return kernels;
}();

}  // namespace trelliq::cpu
