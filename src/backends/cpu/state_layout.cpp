#include "backends/cpu/state_layout.hpp"

namespace trelliq::cpu {

DeltaLayout::DeltaLayout(const DeltaShape& shape, std::int64_t first)
    : padded_values(round_up(shape.value_dim, kDeltaPanel)),
      matrix_floats(std::int64_t{shape.key_dim} * padded_values),
      entry_floats(round_up(padded_values + shape.key_dim + 1, kDeltaPanel)),
      head_floats(matrix_floats + kRewindTokens * entry_floats),
      heads(first),
      inputs(heads + shape.value_heads * head_floats),
      end(inputs + round_up(kConvRing * shape.channels(), kDeltaPanel)) {}

StateLayout::StateLayout(const Program& program) {
  for (const DeltaShape& shape : program.states) floats = nets.emplace_back(shape, floats).end;
  for (const int width : program.histories) {
    histories.push_back(floats);
    floats += round_up(kHistoryRing * width, kDeltaPanel);
  }
}

}  // namespace trelliq::cpu
