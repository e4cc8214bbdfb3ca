#include <immintrin.h>

#include "backends/cpu/kernels_impl.hpp"

namespace trelliq::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRowsAtOnce = 6;  // Twelve sums, two weights and an input fill the 16 registers.
  using Floats = float __attribute__((vector_size(32)));
  using Word = std::uint32_t __attribute__((vector_size(32)));
  using Ints = std::int32_t __attribute__((vector_size(32)));

  static TRELLIQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static TRELLIQ_INLINE Word from_previous_run(Word word) {
    return Word(_mm256_permutevar8x32_epi32(__m256i(word), _mm256_setr_epi32(7, 0, 1, 2, 3, 4, 5, 6)));
  }

  static TRELLIQ_INLINE Ints sum_bytes(Word word) {
    return Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(word), _mm256_set1_epi8(1)), _mm256_set1_epi16(1)));
  }

  static TRELLIQ_INLINE Word load_shorts(const void* from) {
    return Word(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  }

  static TRELLIQ_INLINE Floats load_halves(const void* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  }
};

}  // namespace

const Kernels kAvx2Kernels = make_kernels<Avx2>("avx2");

}  // namespace trelliq::cpu
