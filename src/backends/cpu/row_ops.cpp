// The operations that need no more than a loop over the rows.

#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/cpu/operations.hpp"

namespace trelliq::cpu {
namespace {

/// Where the sequence of a row keeps a history's value for the token at `index`.
float* history_at(const Workspace& work, HistoryId history, int row, int index) {
  return work.slot(row) + work.pages.state.histories[history] + index % kHistoryRing * work.program.histories[history];
}

}  // namespace

void rms_norm(const float* in, std::span<const float> weight, float eps, float* out) {
  double squares = 0;
  for (std::size_t i = 0; i < weight.size(); ++i) squares += double{in[i]} * in[i];
  const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(weight.size()) + eps));
  for (std::size_t i = 0; i < weight.size(); ++i) out[i] = in[i] * scale * weight[i];
}

void run(Workspace& work, const op::Embed& embed, std::span<const TokenId> last_drawn) {
  work.for_each(work.rows(), [&](int index, int) {
    const Row& row = work.row(index);
    const TokenId token = row.token == kLastDrawn ? last_drawn[row.slot] : row.token;
    work.loaded.matrices[embed.table].read_row(token, work.at(embed.out, index));
  });
}

void run(Workspace& work, const op::Rotations& rotations) {
  const RopeSpec& rope = work.program.ropes[rotations.rope];
  work.for_each(work.rows(), [&](int index, int) {
    const Row& row = work.row(index);
    float* out = work.at(rotations.out, index);
    for (int pair = 0; pair < rope.pairs(); ++pair) {
      const float frequency = rope_frequency(rope.frequencies[pair], rope.long_frequencies[pair], rope.stretch,
                                             row.length, pair, rope.pairs());
      const float angle = static_cast<float>(row.position_on(rope.axis(pair))) * frequency;
      *out++ = rope.amplitude * std::cos(angle);
      *out++ = rope.amplitude * std::sin(angle);
    }
    work.zero_padding(rotations.out, index);
  });
}

void run(Workspace& work, const op::RmsNorm& norm) {
  work.for_each(work.rows_of(norm.out), [&](int row, int) {
    rms_norm(work.at(norm.in, row), work.loaded.vectors[norm.norm.weight], norm.norm.eps, work.at(norm.out, row));
    work.zero_padding(norm.out, row);
  });
}

std::int64_t temporary_floats(const Program& program, const op::Linear& linear, int rows) {
  return rows * stride_of(program.buffers[linear.in]);
}

void run(Workspace& work, const op::Linear& linear) {
  const PackedMatrix& matrix = work.loaded.matrices[linear.matrix];
  const int rows = work.rows_of(linear.in);
  if (rows == 0) return;
  work.for_each(rows,
                [&](int row, int) { matrix.prepare_input(work.at(linear.in, row), row, rows, work.temporary()); });
  work.for_each(matrix.output_blocks(), [&](int block, int thread) {
    matrix.multiply(work.temporary(), rows, block, work.scratch(thread), work.at(linear.out, 0));
  });
}

void run(Workspace& work, const op::Concat& both) {
  work.for_each(work.rows_of(both.out), [&](int row, int) {
    float* rest = std::copy_n(work.at(both.a, row), work.width(both.a), work.at(both.out, row));
    std::copy_n(work.at(both.b, row), work.width(both.b), rest);
    work.zero_padding(both.out, row);
  });
}

void run(Workspace& work, const op::Recall& recall) {
  work.for_each(work.rows(), [&](int row, int) {
    std::fill_n(work.at(recall.out, row), work.stride(recall.out), 0.0F);
    const int index = work.row(row).index;
    if (index == 0) return;
    const bool in_step = recall.in && row > work.sequence_of(row).begin;
    const float* value = in_step ? work.at(*recall.in, row - 1) : history_at(work, recall.history, row, index - 1);
    std::copy_n(value, work.width(recall.out), work.at(recall.out, row));
  });
}

void run(Workspace& work, const op::Keep& keep) {
  work.for_each(work.rows(), [&](int row, int) {
    if (row + kHistoryRing < work.sequence_of(row).end) return;
    std::copy_n(work.at(keep.in, row), work.width(keep.in), history_at(work, keep.history, row, work.row(row).index));
  });
}

void run(Workspace& work, const op::Gate& gate) {
  work.for_each(work.rows_of(gate.out), [&](int row, int) {
    work.loaded.kernels.gate(gate.activation, work.at(gate.gate, row), work.at(gate.up, row), work.at(gate.out, row),
                             static_cast<int>(work.stride(gate.out)));
  });
}

void run(Workspace& work, const op::Add& add) {
  work.for_each(work.rows_of(add.out), [&](int row, int) {
    std::transform(work.at(add.a, row), work.at(add.a, row + 1), work.at(add.b, row), work.at(add.out, row),
                   std::plus());
  });
}

void run(Workspace& work, const op::SelectRows& select) {
  work.for_each(work.rows_of(select.out), [&](int row, int) {
    std::copy_n(work.at(select.in, work.batch().outputs[row]), work.stride(select.in), work.at(select.out, row));
  });
}

}  // namespace trelliq::cpu
