// The search's error on unit Gaussians and its speed, and then the speed of quantizing a whole matrix.
// Usage: trelliq_bench_search [DEVICE [WEIGHTS [SIDE]]]

#include <chrono>
#include <cstdio>
#include <random>
#include <string>

#include "quantize/matrix_quantizer.hpp"
#include "quantize/rates.hpp"
#include "quantize/rows.hpp"

namespace trelliq::quantize {
namespace {

Grid gaussians(int rows, int columns) {
  std::mt19937 random(1);  // NOLINT(*-msc*, bugprone-random-generator-seed): runs repeat.
  std::normal_distribution<float> normal;
  Grid grid(rows, columns);
  for (float& value : grid.values()) value = normal(random);
  return grid;
}

template <class Work>
double millions_a_second(std::size_t weights, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return static_cast<double>(weights) /
         std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

void time_search(const Workshop& shop, int half_bits, int rings) {
  const float gain = facts_of(half_bits).gain;
  Grid targets = gaussians(rings, exl3::kRing);
  const Floats values = targets.values();
  scale_by(values, gain);
  std::vector<std::uint16_t> states(values.size());
  // A GPU's first call loads the kernel and allocates.
  if (shop.backend.name() != "cpu") shop.algebra().search(half_bits, values, states);
  const double speed = millions_a_second(values.size(), [&] { shop.algebra().search(half_bits, values, states); });
  double squares = 0;
  for (std::size_t i = 0; i < values.size(); ++i)
    squares += std::pow((values[i] - exl3::mul1_weights()[states[i]]) / gain, 2);
  std::printf("%4g  %10.4g  %8.2f\n", half_bits / 2.0, squares / static_cast<double>(values.size()), speed);
  std::fflush(stdout);
}

void time_matrix(const Workshop& shop, int side) {
  const Grid weights = gaussians(side, side);
  const Matrix matrix = {
      side, side, make_tensor("weights", DType::kF32, {side, side}, std::as_bytes(weights.values())), {}, {}};
  const double speed = millions_a_second(weights.values().size(), [&] { quantize_matrix(shop, matrix, 8, {}); });
  std::printf("A matrix of side %d at 4 bits, with its scales, factors and feedback: %.2f million weights/s\n", side,
              speed);
}

}  // namespace
}  // namespace trelliq::quantize

int main(int count, char** arguments) try {
  using namespace trelliq;
  const std::unique_ptr<Backend> backend = open_backend({count > 1 ? arguments[1] : "auto"});
  quantize::Meter meter({});
  const quantize::Workshop shop(*backend, 0, meter);
  std::printf("%s\nbits  mean square  million/s\n", backend->description().c_str());
  const int rings = ceil_div(count > 2 ? std::stoi(arguments[2]) : 1 << 21, exl3::kRing);
  for (const int half_bits : {2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16}) quantize::time_search(shop, half_bits, rings);
  quantize::time_matrix(shop, count > 3 ? std::stoi(arguments[3]) : backend->name() == "cpu" ? 1024 : 4096);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
