#pragma once

#include <random>

#include "quantize/workshop.hpp"
#include "support/devices.hpp"

namespace trelliq::test {

inline Grid normal_grid(int rows, int columns, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Grid grid(rows, columns);
  for (float& value : grid.values()) value = normal(random);
  return grid;
}

inline double sum_of_squares(const Grid& grid) {
  double sum = 0;
  for (const double value : grid.values()) sum += value * value;
  return sum;
}

inline Grid difference(Grid a, const Grid& b) {
  for (std::size_t i = 0; i < a.values().size(); ++i) a.values()[i] -= b.values()[i];
  return a;
}

/// Gives a test on a backend a workshop there.
class InWorkshop : public OnEveryBackend {
 protected:
  quantize::Workshop& shop() { return shop_ ? *shop_ : shop_.emplace(backend(), 2, meter_); }

 private:
  quantize::Meter meter_{{}};
  std::optional<quantize::Workshop> shop_;
};

}  // namespace trelliq::test
