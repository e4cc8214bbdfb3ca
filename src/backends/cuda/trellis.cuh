#pragma once

#include <type_traits>

#include "backends/cuda/warp.cuh"
#include "backends/run_pair.hpp"

namespace trelliq::cuda {

/// An Encoding as a type.
template <Family kFamilyValue, int kHalfBitsValue>
struct Encoded {
  static constexpr Family kFamily = kFamilyValue;
  static constexpr int kHalfBits = kHalfBitsValue;
  static constexpr int kUnitBytes = Encoding{kFamily, kHalfBits}.unit_bytes();
};

/// Calls use(Encoded<...>{}) for a valid encoding, on the host or the device.
#pragma nv_exec_check_disable
template <int kHalfBits = 16, class Use>
__host__ __device__ __forceinline__ void with_encoding(Encoding encoding, const Use& use) {
  if constexpr (kHalfBits < 2) {
    use(Encoded<Family::kPlain, kPlainHalfBits>{});
  } else if constexpr (!exl3::Format{exl3::Codebook::kMul1, kHalfBits}.valid()) {
    with_encoding<kHalfBits - 1>(encoding, use);
  } else if (encoding.half_bits != kHalfBits) {
    with_encoding<kHalfBits - 1>(encoding, use);
  } else if (encoding.family == Family::kMul1) {
    use(Encoded<Family::kMul1, kHalfBits>{});
  } else if constexpr (exl3::Format{exl3::Codebook::kMcg, kHalfBits}.valid()) {
    use(Encoded<Family::kHalves, kHalfBits>{});
  }
}

struct WarpLane {
  using Word = uint32_t;

  static __device__ __forceinline__ Word from_previous_run(Word word) {
    return __shfl_sync(kAllLanes, word, (lane_id() + kWarpSize - 4) % kWarpSize);
  }

  // These instructions are the decoder's main cost. Windows that lie whole bytes apart share one funnel shift.
  static __device__ __forceinline__ Word window(Word earlier, Word word, int shift) {
    if (shift >= 24) return __funnelshift_r(word, earlier, shift) & 0xFFFF;
    const Word shifted = shift % 8 == 0 ? word : __funnelshift_r(word, earlier, shift % 8);
    if (shift < 8) return shifted & 0xFFFF;
    return shift < 16 ? __byte_perm(shifted, 0, 0x4421) : shifted >> 16;
  }
};

/// This lane's share of a trellis unit.
template <class Enc>
class TrellisUnit {
 public:
  __device__ __forceinline__ TrellisUnit(const std::byte* unit, exl3::Scramble scramble) : scramble_(scramble) {
    constexpr int kWords = Enc::kHalfBits;
    const auto at = [&](int word) {
      return reinterpret_cast<const uint32_t*>(unit) + unit_word(kWords, lane_id(), word);
    };
    uint32_t* words = pair_.words;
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
    pair_.link();
  }

  /// One weight as a register of terms that add up to it: four bytes, but for a scale and an offset, or two halves.
  __device__ __forceinline__ uint32_t terms(int run, int input, int upper) const {
    const uint32_t state = pair_.state(run, run_position(input, upper));
    if constexpr (Enc::kFamily == Family::kMul1) return state * exl3::scramble_of(exl3::Codebook::kMul1).factor;
    return keep_and_flip(state * scramble_.factor + scramble_.addend, exl3::kHalvesKeep, exl3::kHalvesFlip);
  }

  /// The weights of an even input and the next, in fp16, exactly as the format defines them.
  __device__ __forceinline__ uint32_t weights(int run, int input, int upper) const {
    const uint32_t first = terms(run, input, upper);
    const uint32_t second = terms(run, input + 1, upper);
    const auto halves = [](uint32_t bits) { return reinterpret_cast<const __half2&>(bits); };
    __half2 pair;
    if constexpr (Enc::kFamily == Family::kMul1) {
      // From 1024 up, a half's last place is 1, so adding to its bits adds to its value.
      constexpr uint32_t kBoth = 0x00010001;
      constexpr uint32_t kHalf1024 = 0x6400;
      const auto sum = [](uint32_t bytes) { return __dp4a(bytes, 0x01010101U, kHalf1024); };
      pair = __hfma2(halves(__byte_perm(sum(first), sum(second), 0x5410)), halves(exl3::kMul1ScaleBits * kBoth),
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
  RunPair<Enc::kHalfBits, WarpLane> pair_;
  exl3::Scramble scramble_;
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

/// Word i of a vector, for an i that is constant once loops are unrolled.
__device__ __forceinline__ uint32_t word_of(const uint4& v, int i) { return reinterpret_cast<const uint32_t*>(&v)[i]; }

}  // namespace trelliq::cuda
