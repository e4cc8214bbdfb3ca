#pragma once

#include <cstdint>

// For the few definitions that every backend must share to give the same results.
#ifdef __CUDACC__
#define TRELLIQ_HOST_DEVICE __host__ __device__
#else
#define TRELLIQ_HOST_DEVICE
#endif

namespace trelliq {

template <class Int, class Step>
TRELLIQ_HOST_DEVICE constexpr Int ceil_div(Int value, Step step) {
  return static_cast<Int>((value + step - 1) / step);
}

template <class Int, class Step>
TRELLIQ_HOST_DEVICE constexpr Int round_up(Int value, Step step) {
  return static_cast<Int>(ceil_div(value, step) * step);
}

/// SplitMix64's finalizer: consecutive inputs give independent-looking outputs.
TRELLIQ_HOST_DEVICE constexpr std::uint64_t mix_bits(std::uint64_t value) {
  std::uint64_t z = (value + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}

constexpr std::int64_t kMiB = std::int64_t{1} << 20;

}  // namespace trelliq
