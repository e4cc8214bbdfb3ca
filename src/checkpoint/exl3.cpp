#include "checkpoint/exl3.hpp"

#include "core/half.hpp"

namespace trelliq::exl3 {

std::uint16_t codebook_value(Codebook codebook, std::uint16_t state) {
  const Scramble scramble = scramble_of(codebook);
  const std::uint32_t bits = state * scramble.factor + scramble.addend;
  // Both sums are exact in a float, so the conversion is the only rounding.
  if (codebook == Codebook::kMul1) {
    const std::uint32_t sum = (bits & 0xFF) + (bits >> 8 & 0xFF) + (bits >> 16 & 0xFF) + (bits >> 24);
    return float_to_half(static_cast<float>(1024 + sum) * kMul1Scale + kMul1Bias);
  }
  const std::uint32_t halves = (bits & kHalvesKeep) ^ kHalvesFlip;
  return float_to_half(half_to_float(halves & 0xFFFF) + half_to_float(halves >> 16));
}

std::array<std::uint16_t, 256> decode_tile(Format format, std::span<const std::uint32_t> words) {
  std::array<std::uint16_t, 256> weights{};
  std::uint32_t state = words[format.tile_words() - 1];  // The ring's end comes before its start.
  for (int position = 0, bit = 0; position < 256; ++position) {
    for (; bit < (position + 1) * format.half_bits / 2; ++bit)
      state = state << 1 | (words[bit / 32] >> (31 - bit % 32) & 1);
    const int input = 2 * (position / 8 % 4) + position % 2 + 8 * (position / 2 % 2);
    const int output = position / 32 + 8 * (position / 4 % 2);
    weights.at(input * kTile + output) = codebook_value(format.codebook, static_cast<std::uint16_t>(state));
  }
  return weights;
}

}  // namespace trelliq::exl3
