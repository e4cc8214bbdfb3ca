#include "quantize/allocation.hpp"

#include <cmath>
#include <queue>
#include <utility>

#include "quantize/rates.hpp"

namespace trelliq::quantize {
namespace {

constexpr int kMostHalfBits = 16;

bool is_rate(int half_bits, bool half_rates) {
  return exl3::Format{.half_bits = half_bits}.valid() && (half_rates || half_bits % 2 == 0);
}

int next_rate(int half_bits, bool half_rates) { return half_bits + (is_rate(half_bits + 1, half_rates) ? 1 : 2); }

/// Routed experts share a rate for each projection: fused kernels need that, and a rarely routed one isn't starved.
std::vector<std::vector<MatrixId>> sets_of(const Source& source) {
  std::vector<std::vector<MatrixId>> sets;
  for (const Segment& segment : source.layers()) {
    for (const Group& group : groups_of(segment)) {
      const int routed = group.experts != nullptr ? 3 * group.experts->routing.experts : 0;
      const std::size_t first = sets.size();
      for (int i = 0; i < std::ssize(group.matrices); ++i) {
        (i >= 3 && i < routed ? sets[first + i % 3] : sets.emplace_back()).push_back(group.matrices[i]);
      }
    }
  }
  return sets;
}

}  // namespace

std::vector<int> allocate(std::span<const Claim> claims, double bits, bool half_rates) {
  // Costs hold for small errors on one text, so nothing falls far below the mean, nor to 1 bit unless it must.
  const int lowest = bits < 2 ? (half_rates ? 3 : 2) : 2 * std::max(2, static_cast<int>(bits) - 1);
  std::vector<int> rates(claims.size(), lowest);
  double room = 0;
  std::priority_queue<std::pair<double, int>> offers;  // What a claim's next rate saves for each bit.
  const auto offer = [&](int index) {
    if (rates[index] == kMostHalfBits) return;
    const int next = next_rate(rates[index], half_rates);
    const double saved = claims[index].cost * (facts_of(rates[index]).distortion - facts_of(next).distortion);
    offers.emplace(saved / static_cast<double>(claims[index].weights * (next - rates[index])), index);
  };
  for (int index = 0; index < std::ssize(claims); ++index) {
    room += static_cast<double>(claims[index].weights) * (2 * bits - lowest);
    offer(index);
  }
  while (!offers.empty()) {
    const int index = offers.top().second;
    offers.pop();
    const int next = next_rate(rates[index], half_rates);
    const auto price = static_cast<double>(claims[index].weights * (next - rates[index]));
    if (price > room + 0.5) continue;
    room -= price;
    rates[index] = next;
    offer(index);
  }
  return rates;
}

bool mixes_rates(double bits, const ConvertOptions& options) {
  return options.mix || options.fit || 2 * bits != std::floor(2 * bits) ||
         !is_rate(static_cast<int>(2 * bits), options.half_rates);
}

Rates choose_rates(const Source& source, double bits, const ConvertOptions& options, std::span<const double> costs) {
  const std::vector<std::vector<MatrixId>> sets = sets_of(source);
  const auto above = static_cast<int>(std::ceil(2 * bits));
  std::vector<int> chosen(sets.size(), is_rate(above, options.half_rates) ? above : above + 1);
  if (!costs.empty()) {
    std::vector<Claim> claims(sets.size());
    for (std::size_t i = 0; i < sets.size(); ++i) {
      for (const MatrixId id : sets[i]) {
        claims[i].weights += padded_weights(source.program.matrices[id]);
        claims[i].cost += costs[id];
      }
    }
    chosen = allocate(claims, bits, options.half_rates);
  }
  Rates rates;
  for (std::size_t i = 0; i < sets.size(); ++i) {
    for (const MatrixId id : sets[i]) rates[source.program.matrices[id].name] = chosen[i];
  }
  if (options.head_bits < 16) rates[source.head().name] = 2 * options.head_bits;
  if (options.embedding_bits < 16) rates[source.embedding().name] = 2 * options.embedding_bits;
  for (const Matrix* matrix : matrices_of(source.with_mtp, source.mtp_segments))
    rates[matrix->name] = 2 * options.mtp_bits;
  for (const Matrix& matrix : source.tower) rates[matrix.name] = 2 * options.tower_bits;
  return rates;
}

}  // namespace trelliq::quantize
