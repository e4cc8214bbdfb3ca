// Both sweeps run from the last tile to the first. A tile waits for those with later inputs, and for those with later
// outputs in its block of 128. So the outputs are dealt into 8 lanes, by their tile's place in its block, and each lane
// sweeps the inputs one step behind the lane before it. A step then rounds one tile for every 16 outputs.

#include "quantize/ldlq.hpp"

#include <array>

#include "quantize/rows.hpp"

namespace trelliq::quantize {
namespace {

using exl3::kRing;

class Rounding {
  static constexpr int kTile = exl3::kTile;
  static constexpr int kLanes = exl3::kBlock / kTile;

 public:
  Rounding(const Workshop& shop, Grid weights, const BlockLdl& inputs, std::span<const BlockLdl> outputs,
           exl3::Format format)
      : shop_(shop),
        inputs_(inputs),
        outputs_(outputs),
        format_(format),
        blocks_(weights.rows() / exl3::kBlock),
        depth_(weights.columns() / kTile),
        targets_(weights.rows(), weights.columns()),
        words_(std::int64_t{depth_} * blocks_ * kLanes * format.tile_words()),
        rings_(kLanes * blocks_, kRing),
        states_(rings_.values().size()) {
    for (int output = 0; output < weights.rows(); ++output) {
      const int lane = kLanes - 1 - output / kTile % kLanes;
      const int row = (lane * blocks_ + output / exl3::kBlock) * kTile + output % kTile;
      std::ranges::copy(weights[output], targets_[row].begin());
    }
    errors_ = std::move(weights = targets_);
  }

  std::vector<std::uint32_t> run() && {
    for (step_ = 0; step_ < depth_ + kLanes - 1; ++step_) {
      const int first_lane = std::max(0, step_ + 1 - depth_);
      const int end_lane = std::min(kLanes, step_ + 1);
      const int first = first_lane * blocks_;
      const int count = (end_lane - first_lane) * blocks_;
      shop_.for_each(count, [&](int index) { aim(first + index); });
      shop_.algebra().search(format_.half_bits, rings_.values().subspan(first * kRing, count * kRing),
                             std::span(states_).subspan(first * kRing, count * kRing));
      shop_.for_each(count, [&](int index) { settle(first + index); });
      for (int lane = first_lane; lane < end_lane; ++lane) feed_inputs(lane);
      shop_.meter.add(count * kRing);
    }
    return std::move(words_);
  }

 private:
  // A strip is 16 outputs: lane * blocks_ + block.
  [[nodiscard]] int input_tile(int strip) const { return depth_ - 1 - (step_ - strip / blocks_); }
  [[nodiscard]] static int place_in_block(int lane) { return (kLanes - 1 - lane) * kTile; }
  [[nodiscard]] static GridView tile_of(Grid& grid, int strip, int input_tile) {
    return grid.view().block({strip * kTile, kTile}, {input_tile * kTile, kTile});
  }

  void aim(int strip) {
    const int lane = strip / blocks_;
    const int block = strip % blocks_;
    const ConstGridView feedback = outputs_[block].lower();
    std::array<std::array<float, kTile>, kTile> target{};
    for (int row = 0; row < kTile; ++row) add_scaled(target[row], tile_of(targets_, strip, input_tile(strip))[row]);
    for (int earlier = 0; earlier < lane; ++earlier) {
      const ConstGridView misses = tile_of(targets_, earlier * blocks_ + block, input_tile(strip));
      for (int from = 0; from < kTile; ++from) {
        const ConstFloats shares = feedback[place_in_block(earlier) + from].subspan(place_in_block(lane));
        for (int row = 0; row < kTile; ++row) add_scaled(target[row], misses[from].first(kTile), shares[row]);
      }
    }
    for (int position = 0; position < kRing; ++position) {
      const auto [input, output] = exl3::place_of(position);
      rings_[strip][position] = target[output][input];
    }
  }

  void settle(int strip) {
    const std::span states = std::span(states_).subspan(strip * kRing, kRing);
    const std::span weights = exl3::mul1_weights();
    const GridView targets = tile_of(targets_, strip, input_tile(strip));
    const GridView errors = tile_of(errors_, strip, input_tile(strip));
    for (int position = 0; position < kRing; ++position) {
      const auto [input, output] = exl3::place_of(position);
      targets[output][input] -= weights[states[position]];
      errors[output][input] -= weights[states[position]];
    }
    const int output_tile = strip % blocks_ * kLanes + place_in_block(strip / blocks_) / kTile;
    const std::int64_t tile = std::int64_t{input_tile(strip)} * blocks_ * kLanes + output_tile;
    exl3::pack_tile(format_, states, std::span(words_).subspan(tile * format_.tile_words()));
  }

  void feed_inputs(int lane) {
    const auto [done, next] = Handover::backward(step_ - lane + 1, depth_ * kTile);
    const Range rows = {lane * blocks_ * kTile, blocks_ * kTile};
    shop_.multiply(
        {targets_.view().block(rows, next), errors_.view().block(rows, done), inputs_.lower().block(done, next)});
  }

  const Workshop& shop_;
  const BlockLdl& inputs_;
  std::span<const BlockLdl> outputs_;
  exl3::Format format_;
  int blocks_;
  int depth_;
  int step_ = 0;
  // By strips. Once a tile is rounded, both have its rounded weights taken off.
  Grid targets_;  // The weights, with the feedback from other inputs.
  Grid errors_;   // The weights alone.
  std::vector<std::uint32_t> words_;
  Grid rings_;
  std::vector<std::uint16_t> states_;
};

}  // namespace

std::vector<std::uint32_t> round_with_feedback(const Workshop& shop, Grid weights, const BlockLdl& inputs,
                                               std::span<const BlockLdl> outputs, exl3::Format format) {
  return Rounding(shop, std::move(weights), inputs, outputs, format).run();
}

}  // namespace trelliq::quantize
