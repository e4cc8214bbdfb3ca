#include "backends/cpu/kernels_impl.hpp"

namespace trelliq::cpu {
namespace {

/// The compiler maps these vectors onto whatever registers the target has.
struct Portable {
  static constexpr int kLanes = 8;
  static constexpr int kRowsAtOnce = 2;
  using Floats = float __attribute__((vector_size(32)));
  using Word = std::uint32_t __attribute__((vector_size(32)));
  using Ints = std::int32_t __attribute__((vector_size(32)));
  using Shorts = std::uint16_t __attribute__((vector_size(16)));

  static TRELLIQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  static TRELLIQ_INLINE Word from_previous_run(Word word) {
    return Word{word[7], word[0], word[1], word[2], word[3], word[4], word[5], word[6]};
  }

  static TRELLIQ_INLINE Ints sum_bytes(Word word) {
    const Word pairs = (word & 0x00FF00FF) + (word >> 8 & 0x00FF00FF);
    return __builtin_bit_cast(Ints, (pairs & 0xFFFF) + (pairs >> 16));
  }

  static TRELLIQ_INLINE Word load_shorts(const void* from) {
    Shorts shorts;
    __builtin_memcpy(&shorts, from, sizeof shorts);
    return __builtin_convertvector(shorts, Word);
  }

  static TRELLIQ_INLINE Floats load_halves(const void* from) {
    const Word bits = load_shorts(from);
    const Word size = bits & 0x7FFF;
    // Only the highest exponent carries into bit 15; it stands for infinity or NaN in a float too.
    const Word not_finite = (0 - ((size + 0x400) >> 15)) & 0x7F800000;
    return __builtin_bit_cast(Floats, (bits ^ size) << 16 | size << 13 | not_finite) * 0x1p112F;
  }
};

}  // namespace

const Kernels kPortableKernels = make_kernels<Portable>("portable");

}  // namespace trelliq::cpu
