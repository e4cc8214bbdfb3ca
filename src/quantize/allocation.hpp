#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "quantize/source.hpp"

namespace trelliq::quantize {

/// Twice the bits of each matrix that is quantized, by its name.
using Rates = std::map<std::string, int, std::less<>>;

/// Matrices that get one rate.
struct Claim {
  std::int64_t weights = 0;
  double cost = 0;  ///< Their share of the KL divergence is this times their rate's distortion.
};

/// Twice the bits for each claim, at a mean of at most `bits`: each further bit goes where it saves the most.
std::vector<int> allocate(std::span<const Claim> claims, double bits, bool half_rates);

/// Whether the layers' rates depend on measured costs.
bool mixes_rates(double bits, const ConvertOptions& options);

/// The rates of everything. `costs` has one for each matrix of the program. Without them, the layers get one rate,
/// which is no lower than `bits`.
Rates choose_rates(const Source& source, double bits, const ConvertOptions& options, std::span<const double> costs);

}  // namespace trelliq::quantize
