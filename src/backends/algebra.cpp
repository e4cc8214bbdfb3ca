#include "backends/algebra.hpp"

#include "checkpoint/exl3.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

void Algebra::multiply(const DenseProduct& product) {
  const auto& [out, a, b, scale, lower] = product;
  if (out.rows != a.rows() || a.columns() != b.rows() || b.columns() != out.columns) {
    throw Error(concat("A ", a.rows(), " by ", a.columns(), " matrix times a ", b.rows(), " by ", b.columns(),
                       " one is not ", out.rows, " by ", out.columns, "."));
  }
  if (out.rows > 0 && out.columns > 0 && a.columns() > 0) run(product);
}

void Algebra::search(int half_bits, std::span<const float> targets, std::span<std::uint16_t> states) {
  const exl3::Format format = {.half_bits = half_bits};
  if (!format.valid() || targets.size() != states.size() || targets.size() % exl3::kRing != 0) {
    throw Error(concat("There is no search for ", targets.size(), " weights at ", half_bits / 2.0, " bits."));
  }
  if (!targets.empty()) run_search(half_bits, targets, states);
  // If costs overflowed, a path may end elsewhere than it began. Its first states are then those that a reader sees.
  for (std::span ring = states; !ring.empty(); ring = ring.subspan(exl3::kRing)) {
    unsigned state = ring[exl3::kRing - 1];
    for (int position = 0; position < 16; ++position) {
      const int bits = format.bits_at(position);
      state = state << bits | (ring[position] & ((1U << bits) - 1));
      ring[position] = static_cast<std::uint16_t>(state);
    }
  }
}

}  // namespace trelliq
