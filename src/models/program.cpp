#include "models/program.hpp"

#include <utility>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

struct Inputs {
  using List = std::vector<BufferId>;
  List operator()(const op::Embed& /*embed*/) const { return {}; }
  List operator()(const op::Rotations& /*rotations*/) const { return {}; }
  List operator()(const op::RmsNorm& norm) const { return {norm.in}; }
  List operator()(const op::Linear& linear) const { return {linear.in}; }
  List operator()(const op::Gate& gate) const { return {gate.gate, gate.up}; }
  List operator()(const op::Add& add) const { return {add.a, add.b}; }
  List operator()(const op::SelectRows& select) const { return {select.in}; }
  List operator()(const op::Attention& attention) const {
    List list = {attention.q, attention.k, attention.v};
    if (attention.rotations) list.push_back(*attention.rotations);
    return list;
  }
};

template <class T>
int push(std::vector<T>& list, T item) {
  list.push_back(std::move(item));
  return static_cast<int>(list.size()) - 1;
}

}  // namespace

std::vector<BufferId> inputs_of(const Op& op) { return std::visit(Inputs{}, op); }

BufferId output_of(const Op& op) {
  return std::visit([](const auto& operation) { return operation.out; }, op);
}

std::vector<int> Program::last_reads() const {
  std::vector<int> last(buffers.size());
  for (int index = 0; index < std::ssize(ops); ++index) {
    last[output_of(ops[index])] = index;
    for (const BufferId input : inputs_of(ops[index])) last[input] = index;
  }
  last[result] = static_cast<int>(ops.size());
  return last;
}

std::int64_t Program::weight_bytes() const {
  std::int64_t bytes = 0;
  for (const Matrix& matrix : matrices) bytes += matrix.bytes();
  for (const Tensor& vector : vectors) bytes += vector.bytes();
  return bytes;
}

template <class Operation>
BufferId ProgramBuilder::append(Operation operation, Buffer out) {
  operation.out = push(program_.buffers, out);
  program_.ops.emplace_back(operation);
  return operation.out;
}

void ProgramBuilder::expect(BufferId id, Buffer wanted) const {
  const Buffer& buffer = program_.buffers.at(id);
  if (buffer.width == wanted.width && buffer.selected == wanted.selected) return;
  throw Error(concat("Operation ", program_.ops.size(), " needs ", wanted.width, " channels of ",
                     wanted.selected ? "selected" : "all", " rows, which buffer ", id, " doesn't have."));
}

MatrixId ProgramBuilder::add_matrix(Matrix matrix) { return push(program_.matrices, std::move(matrix)); }

VectorId ProgramBuilder::add_vector(Tensor tensor) { return push(program_.vectors, std::move(tensor)); }

BufferId ProgramBuilder::embed(MatrixId table) {
  const Matrix& matrix = program_.matrices.at(table);
  if (matrix.trellis) throw Error(matrix.weights.label() + " is quantized, and can't serve as an embedding.");
  return append(op::Embed{table, 0}, {matrix.inputs});
}

BufferId ProgramBuilder::rotations(const RopeSpec& rope) {
  for (const Op& op : program_.ops) {
    const auto* earlier = std::get_if<op::Rotations>(&op);
    if (earlier != nullptr && program_.ropes[earlier->rope] == rope) return earlier->out;
  }
  return append(op::Rotations{push(program_.ropes, rope), 0}, {2 * rope.pairs()});
}

BufferId ProgramBuilder::rms_norm(BufferId in, NormWeights norm) {
  const Buffer out = {static_cast<int>(program_.vectors.at(norm.weight).elements()), program_.buffers.at(in).selected};
  expect(in, out);
  return append(op::RmsNorm{in, norm, 0}, out);
}

BufferId ProgramBuilder::linear(BufferId in, MatrixId matrix) {
  const bool selected = program_.buffers.at(in).selected;
  expect(in, {program_.matrices.at(matrix).inputs, selected});
  return append(op::Linear{in, matrix, 0}, {program_.matrices[matrix].outputs, selected});
}

BufferId ProgramBuilder::attention(op::Attention attention) {
  const AttentionShape& shape = attention.shape;
  expect(attention.q, {shape.heads * shape.head_dim});
  expect(attention.k, {shape.kv_heads * shape.head_dim});
  expect(attention.v, {shape.kv_heads * shape.head_dim});
  if (attention.rotations && program_.buffers.at(*attention.rotations).width > shape.head_dim) {
    expect(*attention.rotations, {shape.head_dim});
  }
  attention.cache = push(program_.cache_layers, {shape.kv_heads, shape.head_dim});
  return append(attention, {shape.heads * shape.head_dim});
}

BufferId ProgramBuilder::gate(BufferId gate, BufferId up, Activation activation) {
  expect(up, program_.buffers.at(gate));
  return append(op::Gate{gate, up, activation, 0}, program_.buffers[gate]);
}

BufferId ProgramBuilder::add(BufferId a, BufferId b) {
  expect(b, program_.buffers.at(a));
  return append(op::Add{a, b, 0}, program_.buffers[a]);
}

BufferId ProgramBuilder::select_rows(BufferId in) {
  const int width = program_.buffers.at(in).width;
  expect(in, {width});
  return append(op::SelectRows{in, 0}, {width, true});
}

Program ProgramBuilder::finish(BufferId result) && {
  expect(result, {program_.buffers.at(result).width, true});
  program_.result = result;
  return std::move(program_);
}

}  // namespace trelliq
