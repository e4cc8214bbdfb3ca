#pragma once

// Reads a head's keys or values, as cache_layout.hpp describes them, straight into registers.

#include <cstddef>

#include "backends/cache_format.hpp"
#include "backends/cpu/vector_math.hpp"

namespace trelliq::cpu {

/// Two vectors' worth of columns, from `column` on.
template <class Isa, CacheKind kKind, bool kKeys>
class CacheRows {
 public:
  using V = VectorMath<Isa>;
  using Floats = typename V::Floats;
  static_assert(2 * Isa::kLanes <= kGroupChannels);

  TRELLIQ_INLINE CacheRows(const std::byte* side, int bits, int channels, int column)
      : side_(side),
        scales_(reinterpret_cast<const std::uint16_t*>(side + kPageTokens * channels * bits / 8)),
        bits_(kKind == CacheKind::kFp8 ? 8 : bits),
        columns_(kKeys ? kPageTokens : channels),
        column_(column) {
    if constexpr (kKind != CacheKind::kHalves && !kKeys) {
      for (int token = 0; token < kPageTokens; token += Isa::kLanes) {
        V::store(token_scales_ + token, V::load_halves(scales_of(column) + token));
      }
    }
  }

  /// `vector` is 0 or 1.
  [[nodiscard]] TRELLIQ_INLINE Floats load(int row, int vector) const {
    const int column = column_ + vector * Isa::kLanes;
    if constexpr (kKind == CacheKind::kHalves) {
      return V::load_halves(reinterpret_cast<const std::uint16_t*>(side_) + row * columns_ + column);
    } else if constexpr (kKeys) {
      return decode(codes(row, column)) * V::load_halves(scales_of(row) + column);
    } else {
      return decode(codes(row, column)) * token_scales_[row];
    }
  }

 private:
  using Word = typename V::Word;

  [[nodiscard]] TRELLIQ_INLINE const std::uint16_t* scales_of(int channel) const {
    return scales_ + (kKind == CacheKind::kFp8 ? 0 : channel / kGroupChannels * kPageTokens);
  }

  [[nodiscard]] TRELLIQ_INLINE Word codes(unsigned row, int column) const {
    const auto* words = reinterpret_cast<const std::uint32_t*>(side_) + row * bits_ / 32 * columns_ + column;
    const unsigned shift = row * bits_ % 32;
    Word word = V::template load<Word>(words) >> shift;
    if (shift + bits_ > 32) word |= V::template load<Word>(words + columns_) << (32 - shift);
    return word & ((1U << bits_) - 1);
  }

  static TRELLIQ_INLINE Floats to_floats(Word word) {
    return __builtin_convertvector(__builtin_bit_cast(typename V::Ints, word), Floats);
  }

  [[nodiscard]] TRELLIQ_INLINE Floats decode(Word codes) const {
    if constexpr (kKind == CacheKind::kIntegers) {
      return to_floats(codes) - (static_cast<float>(1 << (bits_ - 1)) - 0.5F);
    } else {
      const Word size = codes & 0x7F;
      const Floats value = size < 8 ? to_floats(size) * 0x1p-9F : V::from_bits((size << 20) + (120U << 23));
      return V::from_bits(__builtin_bit_cast(Word, value) | (codes & 0x80) << 24);
    }
  }

  const std::byte* side_;
  const std::uint16_t* scales_;
  int bits_;
  int columns_;
  int column_;
  float token_scales_[kPageTokens];
};

}  // namespace trelliq::cpu
