#include "quantize/gradients.hpp"

#include <ranges>
#include <utility>

#include "quantize/dense_weights.hpp"
#include "quantize/probe.hpp"
#include "quantize/tape.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {
namespace {

void pull_back(Tape& tape, const op::Add& add, Grid& gradient) {
  for (const BufferId input : {add.a, add.b}) add_scaled(tape.gradients.at(input).values(), gradient.values());
}

void pull_back(Tape& tape, const op::SelectRows& select, Grid& gradient) {
  add_scaled(tape.gradients.at(select.in).values(), gradient.values());
}

void pull_back(Tape& tape, const op::RmsNorm& norm, Grid& gradient) {
  const RowNorm row_norm(tape.program, norm.norm);
  const Grid& in = tape.values.at(norm.in);
  tape.shop.for_each(in.rows(), [&](int row) { row_norm.pull_back(in[row], gradient[row]); });
  add_scaled(tape.gradients.at(norm.in).values(), gradient.values());
}

void pull_back(Tape& tape, const op::Linear& linear, Grid& gradient) {
  tape.observe(tape.shop, linear.matrix, tape.values.at(linear.in), gradient);
  const Matrix& matrix = tape.program.matrices[linear.matrix];
  for (const Range panel : panels_of(matrix)) {
    tape.shop.multiply({tape.gradients.at(linear.in), gradient.view().with_columns(panel), read_panel(matrix, panel)});
  }
}

void pull_back(Tape& tape, const op::Gate& gate, Grid& gradient) {
  pull_back_gate(tape.shop, gate.activation, tape.values.at(gate.gate), tape.values.at(gate.up), gradient,
                 tape.gradients.at(gate.gate), tape.gradients.at(gate.up));
}

void pull_back(Tape& /*tape*/, const op::Rotations& /*rotations*/, Grid& /*gradient*/) {}

/// What no layer of the main pass has.
template <class Operation>
  requires TowerOnly<Operation> ||
           OneOf<Operation, op::Embed, op::Inject, op::CacheKeys, op::Concat, op::Recall, op::Keep>
void pull_back(Tape& /*tape*/, const Operation& /*operation*/, Grid& /*gradient*/) {
  throw Error("A layer has an operation without a gradient.");
}

}  // namespace

void pull_back_gate(const Workshop& shop, Activation activation, ConstGridView gate, ConstGridView up,
                    ConstGridView gradient, GridView gate_gradient, GridView up_gradient) {
  shop.for_each(gate.rows, [&](int row) {
    for (int i = 0; i < gate.columns; ++i) {
      const auto [value, slope] = activate(activation, gate[row][i]);
      gate_gradient[row][i] += gradient[row][i] * slope * up[row][i];
      up_gradient[row][i] += gradient[row][i] * value;
    }
  });
}

Grid pull_back(Workshop& shop, const Program& program, const Segment& segment, const Text& text, ConstGridView input,
               Grid gradient, const Observer& observe) {
  Tape tape = {shop, program, text, observe};
  tape.values.emplace(segment.input.value(), input);
  tape.gradients.emplace(segment.output, std::move(gradient));
  for (const Op& op : segment.own() | std::views::reverse) {
    const BufferId out = output_of(op).value();
    tape.values.erase(out);
    for (const BufferId in : inputs_of(op)) {
      tape.gradients.try_emplace(in, text.size(), program.buffers[in].width);
      if (tape.values.contains(in) || std::holds_alternative<op::Add>(op)) continue;
      tape.values.emplace(in, Probe(shop, program, segment, in, text.longest_row()).run(text, input));
    }
    std::visit([&](const auto& operation) { pull_back(tape, operation, tape.gradients.at(out)); }, op);
    tape.gradients.erase(out);
  }
  return std::move(tape.gradients.at(*segment.input));
}

}  // namespace trelliq::quantize
