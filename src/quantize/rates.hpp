#pragma once

#include <array>

namespace trelliq::quantize {

/// What the mul1 codebook does for unit Gaussians.
struct RateFacts {
  float gain;        ///< What to multiply them by first. At high rates, less keeps the tails inside the codebook.
  float distortion;  ///< The mean squared error that is left.
};

/// `half_bits` is that of a valid exl3::Format.
constexpr RateFacts facts_of(int half_bits) {
  constexpr std::array<RateFacts, 11> kFacts = {{{1.12F, 0.273F},
                                                 {1.04F, 0.137F},
                                                 {1.0F, 0.0684F},
                                                 {0.97F, 0.0345F},
                                                 {0.945F, 0.0174F},
                                                 {0.925F, 0.0088F},
                                                 {0.905F, 0.00445F},
                                                 {0.87F, 0.00115F},
                                                 {0.83F, 0.000298F},
                                                 {0.77F, 0.000081F},
                                                 {0.72F, 0.000022F}}};
  return kFacts.at(half_bits <= 8 ? half_bits - 2 : half_bits / 2 + 2);
}

}  // namespace trelliq::quantize
