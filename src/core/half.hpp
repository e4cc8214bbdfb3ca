#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace trelliq {

constexpr float kHalfMax = 65504;

inline float half_to_float(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t rest = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest);
  // The multiplication moves the exponent's bias, and normalizes subnormals with it.
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

/// Rounds to nearest even. Values beyond the range saturate, so that one outlier can't turn a row into NaNs.
inline std::uint16_t float_to_half(float value) {
  if (std::isnan(value)) return 0x7E00;
  const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 16 & 0x8000U;
  const float size = std::abs(value) < kHalfMax ? std::abs(value) : kHalfMax;
  // Beside 0.5 a float's last place is 2^-24, a subnormal half's step, so the addition does the rounding.
  if (size < 0x1p-14F) return static_cast<std::uint16_t>(sign | (std::bit_cast<std::uint32_t>(size + 0.5F) & 0x7FFU));
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(size) - (112U << 23);
  return static_cast<std::uint16_t>(sign | (bits + 0xFFFU + (bits >> 13 & 1U)) >> 13);
}

inline float bfloat_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

/// Rounds to nearest even.
inline std::uint16_t float_to_bfloat(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : static_cast<std::uint16_t>((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

}  // namespace trelliq
