#pragma once

#include <type_traits>

#include "backends/cuda/run_pair.cuh"
#include "backends/cuda/warp.cuh"

namespace trelliq::cuda {

/// An Encoding as a type.
template <Family kFamilyValue, int kHalfBitsValue>
struct Encoded {
  static constexpr Family kFamily = kFamilyValue;
  static constexpr int kHalfBits = kHalfBitsValue;
  static constexpr int kUnitBytes = Encoding{kFamily, kHalfBits}.unit_bytes();
};

#pragma nv_exec_check_disable
template <int kHalfBits, class Use>
__host__ __device__ __forceinline__ void with_family(Family family, const Use& use) {
  if constexpr (exl3::Format{exl3::Codebook::kMcg, kHalfBits}.valid()) {
    if (family == Family::kHalves) return use(Encoded<Family::kHalves, kHalfBits>{});
  }
  use(Encoded<Family::kMul1, kHalfBits>{});
}

/// Calls use(Encoded<...>{}) for a valid encoding, on the host or the device. There a chain of comparisons would miss
/// the instruction cache at each link.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ __forceinline__ void with_encoding(Encoding encoding, const Use& use) {
  // clang-format off
  switch (encoding.half_bits) {
    case 2: return with_family<2>(encoding.family, use);
    case 3: return with_family<3>(encoding.family, use);
    case 4: return with_family<4>(encoding.family, use);
    case 5: return with_family<5>(encoding.family, use);
    case 6: return with_family<6>(encoding.family, use);
    case 7: return with_family<7>(encoding.family, use);
    case 8: return with_family<8>(encoding.family, use);
    case 10: return with_family<10>(encoding.family, use);
    case 12: return with_family<12>(encoding.family, use);
    case 14: return with_family<14>(encoding.family, use);
    case 16: return with_family<16>(encoding.family, use);
    default: return use(Encoded<Family::kPlain, kPlainHalfBits>{});
  }
  // clang-format on
}

/// A state times 2^16 + 1 is the state twice over, and times this it is the state again.
constexpr uint32_t kUndoTwice = 0xFFFF0001;
static_assert(kUndoTwice * 0x10001U == 1);

/// This lane's share of a trellis unit.
template <class Enc>
struct UnitWords {
  uint32_t words[Enc::kHalfBits];

  UnitWords() = default;

  __device__ __forceinline__ explicit UnitWords(const std::byte* unit) {
    constexpr int kWords = Enc::kHalfBits;
    const auto at = [&](int word) {
      return reinterpret_cast<const uint32_t*>(unit) + unit_word(kWords, lane_id(), word);
    };
#pragma unroll
    for (int i = 0; i + 4 <= kWords; i += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(at(i));
      words[i] = four.x;
      words[i + 1] = four.y;
      words[i + 2] = four.z;
      words[i + 3] = four.w;
    }
    if constexpr (kWords % 4 >= 2) {
      const uint2 two = *reinterpret_cast<const uint2*>(at(kWords / 4 * 4));
      words[kWords / 4 * 4] = two.x;
      words[kWords / 4 * 4 + 1] = two.y;
    }
    if constexpr (kWords % 2 == 1) words[kWords - 1] = *at(kWords - 1);
  }
};

/// And its weights.
///
/// Decoding is bound by two units that each take an instruction every other cycle: one shifts and permutes, and the
/// other multiplies. Either can pick half of a word or add up its bytes, so those go to whichever has less to do.
template <class Enc>
class TrellisUnit {
 public:
  TrellisUnit() = default;

  __device__ __forceinline__ TrellisUnit(const std::byte* unit, exl3::Scramble scramble)
      : TrellisUnit(UnitWords<Enc>(unit), scramble) {}

  __device__ __forceinline__ TrellisUnit(const UnitWords<Enc>& loaded, exl3::Scramble scramble)
      : scramble_(scramble), twice_factor_(kMul1 ? 0 : pinned(scramble.factor * kUndoTwice)) {
#pragma unroll
    for (int i = 0; i < Enc::kHalfBits; ++i) pair_.words[i] = loaded.words[i];
    pair_.link();
  }

  /// One weight as a register of terms that add up to it: four bytes, but for a scale and an offset, or two halves.
  __device__ __forceinline__ uint32_t terms(int run, int input, int upper) const {
    return scrambled<!kMul1 ? 2 : kFewShifts ? 0 : 1>(run, run_position(input, upper));
  }

  /// The weights of an even input and the next, in fp16, exactly as the format defines them.
  __device__ __forceinline__ uint32_t weights(int run, int input, int upper) const {
    const uint32_t first = scrambled<kMul1 ? 0 : 2>(run, run_position(input, upper));
    const uint32_t second = scrambled<kMul1 ? 0 : 2>(run, run_position(input + 1, upper));
    const auto halves = [](uint32_t bits) { return reinterpret_cast<const __half2&>(bits); };
    __half2 pair;
    if constexpr (kMul1) {
      // From 1024 up, a half's last place is 1, so adding to its bits adds to its value.
      constexpr uint32_t kBoth = 0x00010001;
      constexpr uint32_t kHalf1024 = 0x6400;
      const auto sum = [](uint32_t bytes) { return __dp4a(bytes, 0x01010101U, kHalf1024); };
      const uint32_t other = kFewShifts ? add_bytes(second, kHalf1024) : sum(second);
      pair = __hfma2(halves(__byte_perm(sum(first), other, 0x5410)), halves(exl3::kMul1ScaleBits * kBoth),
                     halves(exl3::kMul1BiasBits * kBoth));
    } else {
      pair = __hadd2(halves(__byte_perm(first, second, 0x5410)), halves(__byte_perm(first, second, 0x7632)));
    }
    return reinterpret_cast<const uint32_t&>(pair);
  }

  /// The fp16 MMA operand for inputs 2j, 2j + 1, 2j + 8 and 2j + 9 of a run.
  __device__ __forceinline__ uint4 operand(int run, int j) const {
    return {weights(run, 2 * j, 0), weights(run, 2 * j, 1), weights(run, 2 * j + 8, 0), weights(run, 2 * j + 8, 1)};
  }

 private:
  static constexpr bool kMul1 = Enc::kFamily == Family::kMul1;
  /// At 2, 4 and 8 bits most states start on a byte of a word that is shifted anyway.
  static constexpr bool kFewShifts = Enc::kHalfBits == 4 || Enc::kHalfBits == 8 || Enc::kHalfBits == 16;
  /// Whether states that lie whole bytes apart are close enough for every shifted word to hold one.
  static constexpr bool kDense = Enc::kHalfBits != 7 && Enc::kHalfBits != 10 && Enc::kHalfBits != 14;

  __device__ __forceinline__ uint32_t shifted(int run, int index, int bits) const {
    const uint32_t word = pair_.word(run, index);
    return bits == 0 ? word : __funnelshift_r(word, pair_.word(run, index - 1), bits);
  }

  /// The multiplier picks the upper half of a word if kByProduct is at least 1, and the lower too if it is 2.
  template <int kByProduct>
  __device__ __forceinline__ uint32_t scrambled(int run, int position) const {
    const auto [last, shift] = pair_.place_of(run, position);
    const int bits = shift <= 24 || kDense ? shift % 8 : shift;
    const uint32_t word = shifted(run, last, bits);
    uint32_t factor = kMul1 ? exl3::scramble_of(exl3::Codebook::kMul1).factor : scramble_.factor;
    uint32_t state;
    if (shift - bits == 0) {
      state = kByProduct >= 2 ? __dp2a_lo(word, 0x0001U, 0U) : word & 0xFFFF;
    } else if (shift - bits == 8) {
      state = __byte_perm(word, 0, 0x4421);
    } else if (shift - bits == 16) {
      state = kByProduct >= 1 ? __dp2a_lo(word, 0x0100U, 0U) : word >> 16;
    } else {
      // A permutation of two words has no third for zeros.
      state = __byte_perm(word, shifted(run, last - 1, bits), 0x4343);
      factor = kMul1 ? factor * kUndoTwice : twice_factor_;
    }
    if constexpr (kMul1) return state * factor;
    return keep_and_flip(state * factor + scramble_.addend, exl3::kHalvesKeep, exl3::kHalvesFlip);
  }

  RunPair<Enc::kHalfBits> pair_;
  exl3::Scramble scramble_;
  uint32_t twice_factor_;
};

class PlainUnit {
 public:
  __device__ __forceinline__ PlainUnit(const std::byte* unit, exl3::Scramble /*unused*/ = {})
      : operands_(reinterpret_cast<const uint4*>(unit) + lane_id()) {}

  __device__ __forceinline__ uint4 operand(int run, int j) const { return operands_[(4 * run + j) * kWarpSize]; }

 private:
  const uint4* operands_;
};

template <class Enc>
using Unit = std::conditional_t<Enc::kFamily == Family::kPlain, PlainUnit, TrellisUnit<Enc>>;

}  // namespace trelliq::cuda
