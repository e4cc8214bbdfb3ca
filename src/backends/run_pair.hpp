#pragma once

// How both backends hold trellis bits. A tile's ring is cut into 8 runs of 32 weights: run g has all 16 inputs of
// outputs g and g + 8. A lane, of a warp or of a SIMD register, holds run g of two tiles, back to back. That is a
// whole number of words at every rate, so all lanes find their states at the same, constant, shifts.

#include <cstdint>

#include "core/math.hpp"

#define TRELLIQ_INLINE TRELLIQ_HOST_DEVICE inline __attribute__((always_inline))

namespace trelliq {

constexpr int kRuns = 8;

/// The position in a run of the weight for one of the tile's 16 inputs, and output g (`upper` 0) or g + 8 (1).
TRELLIQ_INLINE constexpr int run_position(int input, int upper) {
  return input % 8 / 2 * 8 + upper * 4 + input / 8 * 2 + input % 2;
}

/// Word `index` of the pair made of run `run` of two tiles, given as stored.
TRELLIQ_INLINE std::uint32_t run_pair_word(int half_bits, const std::uint32_t* first, const std::uint32_t* second,
                                           int run, int index) {
  // A run is `half_bits` pieces of 16 bits.
  const auto piece = [&](int at) {
    const int in_ring = run * half_bits + (at < half_bits ? at : at - half_bits);
    return (at < half_bits ? first : second)[in_ring / 2] >> (in_ring % 2 == 0 ? 16 : 0) & 0xFFFF;
  };
  return piece(2 * index) << 16 | piece(2 * index + 1);
}

/// `Lane` gives the `Word` type, `window(earlier, word, shift)`, the 16 bits from `shift` up in those two words, and
/// `from_previous_run(word)`, the value held by the lane with run g - 1 of the same tiles.
/// Callers unroll their loops, so that every index here is a constant.
template <int kHalfBits, class Lane>
struct RunPair {
  using Word = typename Lane::Word;
  static constexpr int kMiddle = kHalfBits / 2;  // The word in which the second run starts.
  static constexpr bool kStartsMidWord = kHalfBits % 2 == 1;

  Word words[kHalfBits];  // NOLINT(*-avoid-c-arrays): std::array isn't device code.
  Word before_first;      // In the low half, the 16 bits of the ring before each run.
  Word before_second;

  /// Call once `words` is filled.
  TRELLIQ_INLINE void link() {
    before_first = Lane::from_previous_run(kStartsMidWord ? words[kMiddle] >> 16 : words[kMiddle - 1]);
    before_second = Lane::from_previous_run(words[kHalfBits - 1]);
  }

  [[nodiscard]] TRELLIQ_INLINE Word state(int run, int position) const {
    const int end = run * 16 * kHalfBits + (position + 1) * kHalfBits / 2;
    const int last = (end - 1) / 32;
    return Lane::window(word(run, last - 1), word(run, last), 32 * (last + 1) - end);
  }

 private:
  /// words[index], but with the ring's own bits before the start of the run.
  [[nodiscard]] TRELLIQ_INLINE Word word(int run, int index) const {
    if (run == 0) return index < 0 ? before_first : words[index];
    if (index < kMiddle) return before_second;
    return kStartsMidWord && index == kMiddle ? before_second << 16 | (words[index] & 0xFFFF) : words[index];
  }
};

}  // namespace trelliq
