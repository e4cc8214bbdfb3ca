#pragma once

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/vector_math.hpp"

namespace trelliq::cpu {

// A decoder turns one step of a panel, 32 inputs by 2 * kLanes outputs, into floats. It calls
// use(input, lower, upper) in the order of the inputs.
constexpr int kStepInputs = 32;

/// mcg and 3inst differ only in their Scramble, and share the code for `kMul1` false.
template <class Isa, bool kMul1, int kHalfBits>
struct TrellisDecoder {
  using V = VectorMath<Isa>;
  using Floats = typename V::Floats;
  using Word = typename V::Word;
  static constexpr int kStepBytes = kHalfBits * sizeof(Word);

  static TRELLIQ_INLINE Floats weight(Word state, exl3::Scramble scramble) {
    if constexpr (kMul1) {
      const Word bits = state * scramble.factor;
      return V::fma(__builtin_convertvector(V::sum_bytes(bits), Floats), V::splat(exl3::kMul1Scale),
                    V::splat(1024 * exl3::kMul1Scale + exl3::kMul1Bias));
    } else {
      const Word halves = ((state * scramble.factor + scramble.addend) & exl3::kHalvesKeep) ^ exl3::kHalvesFlip;
      return V::from_normal_half(halves) + V::from_normal_half(halves << 16);
    }
  }

  template <class Use>
  static TRELLIQ_INLINE void step(const std::byte* from, exl3::Scramble scramble, Use& use) {
    RunPair<kHalfBits, V> pair;
#pragma GCC unroll 16
    for (int i = 0; i < kHalfBits; ++i) pair.words[i] = V::template load<Word>(from + i * sizeof(Word));
    pair.link();
#pragma GCC unroll 32
    for (int input = 0; input < kStepInputs; ++input) {
      use(input, weight(pair.state(input / 16, run_position(input % 16, 0)), scramble),
          weight(pair.state(input / 16, run_position(input % 16, 1)), scramble));
    }
  }
};

template <class Isa, DType kType>
struct DenseDecoder {
  using V = VectorMath<Isa>;
  static constexpr int kVectorBytes = Isa::kLanes * element_bytes(kType);
  static constexpr int kStepBytes = 2 * kStepInputs * kVectorBytes;

  static TRELLIQ_INLINE typename V::Floats weights(const std::byte* from) {
    if constexpr (kType == DType::kF32) return V::load(from);
    return kType == DType::kF16 ? V::load_halves(from) : V::from_bits(V::load_shorts(from) << 16);
  }

  template <class Use>
  static TRELLIQ_INLINE void step(const std::byte* from, exl3::Scramble /*unused*/, Use& use) {
#pragma GCC unroll 8
    for (int input = 0; input < kStepInputs; ++input, from += 2 * kVectorBytes) {
      use(input, weights(from), weights(from + kVectorBytes));
    }
  }
};

template <class Isa>
struct ProductKernels {
  using V = VectorMath<Isa>;
  using Floats = typename V::Floats;
  static constexpr int kBlock = exl3::kBlock;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kPanel = 2 * kLanes;

  struct Accumulate {
    const float* x;
    Floats lower;
    Floats upper;
    TRELLIQ_INLINE void operator()(int input, Floats lower_weights, Floats upper_weights) {
      lower = V::fma(V::splat(x[input]), lower_weights, lower);
      upper = V::fma(V::splat(x[input]), upper_weights, upper);
    }
  };

  struct Keep {
    Floats* to;
    TRELLIQ_INLINE void operator()(int input, Floats lower, Floats upper) const {
      to[2 * input] = lower;
      to[2 * input + 1] = upper;
    }
  };

  /// Multiplies by a decoded panel, kRows rows at a time and then the rest.
  template <int kRows>
  static void multiply_panel(const Floats* panel, const float* x, float* sums, int rows) {
    for (; rows >= kRows; rows -= kRows, x += kRows * kBlock, sums += kRows * kBlock) {
      Accumulate row[kRows];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        row[r] = {x + r * kBlock, V::load(sums + r * kBlock), V::load(sums + r * kBlock + kLanes)};
      }
      for (int input = 0; input < kBlock; ++input) {
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) row[r](input, panel[2 * input], panel[2 * input + 1]);
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        V::store(sums + r * kBlock, row[r].lower);
        V::store(sums + r * kBlock + kLanes, row[r].upper);
      }
    }
    if constexpr (kRows > 1) multiply_panel<kRows / 2>(panel, x, sums, rows);
  }

  // One row uses each weight as it is decoded, given registers to spare. Otherwise a panel is decoded into the L1
  // cache.
  template <class Decoder>
  static void multiply_block(const BlockProduct& product) {
    const std::byte* from = product.weights;
    for (float* sums = product.sums; sums < product.sums + kBlock; sums += kPanel) {
      if (Isa::kRowsAtOnce > 2 && product.rows == 1) {
        Accumulate row = {product.x, V::load(sums), V::load(sums + kLanes)};
#pragma GCC unroll 1
        for (; row.x < product.x + kBlock; row.x += kStepInputs, from += Decoder::kStepBytes)
          Decoder::step(from, product.scramble, row);
        V::store(sums, row.lower);
        V::store(sums + kLanes, row.upper);
      } else {
        Floats panel[2 * kBlock];
#pragma GCC unroll 1
        for (Keep keep = {panel}; keep.to < panel + 2 * kBlock; keep.to += 2 * kStepInputs) {
          Decoder::step(from, product.scramble, keep);
          from += Decoder::kStepBytes;
        }
        multiply_panel<Isa::kRowsAtOnce>(panel, product.x, sums, product.rows);
      }
    }
  }

  template <exl3::Codebook kCodebook, int kHalfBits = 16>
  static MultiplyBlock at_rate(int half_bits) {
    if constexpr (exl3::Format{kCodebook, kHalfBits}.valid()) {
      if (half_bits == kHalfBits)
        return multiply_block<TrellisDecoder<Isa, kCodebook == exl3::Codebook::kMul1, kHalfBits>>;
    }
    if constexpr (kHalfBits > 2) return at_rate<kCodebook, kHalfBits - 1>(half_bits);
    return nullptr;
  }

  static MultiplyBlock trellis_product(exl3::Format format) {
    using exl3::Codebook;
    if (format.codebook == Codebook::kMul1) return at_rate<Codebook::kMul1>(format.half_bits);
    return at_rate<Codebook::kMcg>(format.half_bits);
  }

  static MultiplyBlock dense_product(DType type) {
    if (type == DType::kF16) return multiply_block<DenseDecoder<Isa, DType::kF16>>;
    if (type == DType::kBF16) return multiply_block<DenseDecoder<Isa, DType::kBF16>>;
    return multiply_block<DenseDecoder<Isa, DType::kF32>>;
  }
};

}  // namespace trelliq::cpu
