#include "models/weight_reader.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include "checkpoint/embedding_codec.hpp"
#include "checkpoint/transpose.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

std::string_view module_of(std::string_view tensor) { return tensor.substr(0, tensor.rfind('.')); }

Tensor norm_weight(const Tensor& stored, bool plus_one) {
  std::vector<float> values = stored.floats();
  if (plus_one) {
    // In fp32, as 16 bits beside 1 would lose most of a small weight.
    for (float& value : values) value += 1;
    return make_tensor(stored.name, DType::kF32, stored.shape, std::as_bytes(std::span(values)));
  }
  // Some downloaders make a file at its full size first, so one that was cut off ends in zeros.
  if (std::ranges::all_of(values, [](float value) { return value == 0; })) {
    throw CheckpointError(stored.label() + " is all zeros, as after an unfinished download. Download it again.");
  }
  return stored;
}

}  // namespace

Matrix WeightReader::read(const std::string& name, int inputs, int outputs) {
  used_.insert(name);
  return read_matrix(checkpoint_, name, inputs, outputs);
}

bool WeightReader::is_quantized(const std::string& name) const {
  return checkpoint_.find(name + ".trellis") != nullptr;
}

MatrixId WeightReader::embedding(const std::string& name, int vocab_size, int width) {
  const Tensor table = is_quantized(name) ? exl3::decoded_embedding(checkpoint_, name, vocab_size, width)
                                          : checkpoint_.require_floats(name + ".weight", {{vocab_size, width}});
  return builder_.add_matrix({width, vocab_size, table, {}, {}, name});
}

MatrixId WeightReader::matrix(const std::string& name, int inputs, int outputs) {
  if (!matrices_.contains(name)) matrices_.emplace(name, builder_.add_matrix(read(name, inputs, outputs)));
  return matrices_.at(name);
}

MatrixId WeightReader::convolution(const std::string& name, const Shape& kernel, int outputs) {
  Tensor weights;
  weights.shape = kernel;
  const auto inputs = static_cast<int>(weights.elements());
  const Tensor* stored = checkpoint_.find(name + ".weight");
  if (is_quantized(name) || (stored != nullptr && stored->shape.size() == 2)) return matrix(name, inputs, outputs);
  weights.shape.insert(weights.shape.begin(), outputs);
  weights = checkpoint_.require_floats(name + ".weight", {weights.shape});
  weights.shape = {outputs, inputs};
  Matrix flat{inputs, outputs, weights, {}, {}};
  if (checkpoint_.find(name + ".bias") != nullptr) flat.bias = checkpoint_.require_floats(name + ".bias", {{outputs}});
  return builder_.add_matrix(std::move(flat));
}

MatrixId WeightReader::transposed(const std::string& name, int inputs, int outputs) {
  if (is_quantized(name)) return matrix(name, inputs, outputs);
  Matrix turned{inputs, outputs, {}, {}, {}};
  const Tensor& stored =
      checkpoint_.require_floats(name + (has(name) ? ".weight" : "_weight"),
                                 {{inputs, outputs}, {turned.padded_inputs(), turned.padded_outputs()}});
  turned.weights = transpose(stored);
  return builder_.add_matrix(std::move(turned));
}

MatrixId WeightReader::split(const std::string& name, const std::string& fused, int part, int width) {
  Matrix third = read(name, width, width);
  if (!third.bias && checkpoint_.find(fused + ".bias") != nullptr) {
    Tensor biases = checkpoint_.require_floats(fused + ".bias", {{std::int64_t{3} * width}});
    biases.shape = {3, width};
    third.bias = slice_rows(biases, part, 1);
    third.bias->shape = {width};
  }
  return builder_.add_matrix(std::move(third));
}

std::optional<MatrixId> WeightReader::stacked(const std::array<std::string, 2>& names, int inputs,
                                              std::array<int, 2> outputs) {
  const Matrix first = read(names[0], inputs, outputs[0]);
  std::optional<Matrix> both = stack_matrices(first, read(names[1], inputs, outputs[1]));
  if (!both) return std::nullopt;
  return builder_.add_matrix(*std::move(both));
}

MatrixId WeightReader::mlp(const std::string& prefix, const MlpSpec& spec, int inputs) {
  const MatrixId gate = builder_.add_matrix(read(prefix + spec.gate, inputs, spec.width));
  builder_.add_matrix(read(prefix + spec.up, inputs, spec.width));
  builder_.add_matrix(read(prefix + spec.down, spec.width, inputs));
  return gate;
}

MatrixId WeightReader::stacked_experts(const std::string& prefix, const ExpertsSpec& spec, int inputs) {
  const int experts = spec.routing.experts;
  const int width = spec.expert.width;
  // Qwen3-VL's were published with inputs before outputs. One of the two tensors may be square, but not both.
  const Shape turned_gate_up = {experts, inputs, std::int64_t{2} * width};
  const Shape turned_down = {experts, width, inputs};
  const bool turned = checkpoint_.require(prefix + "gate_up_proj").shape == turned_gate_up &&
                      checkpoint_.require(prefix + "down_proj").shape == turned_down;
  const auto one_of = [&](const char* name, std::int64_t expert, std::int64_t rows, std::int64_t columns) {
    if (turned) std::swap(rows, columns);
    const Tensor stored =
        slice_rows(checkpoint_.require_floats(prefix + name, {{experts, rows, columns}}), expert * rows, rows);
    return turned ? transpose(stored) : stored;
  };
  MatrixId last = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const std::string own = concat(prefix, expert, ".");
    const Tensor gate_up = one_of("gate_up_proj", expert, std::int64_t{2} * width, inputs);
    builder_.add_matrix({inputs, width, slice_rows(gate_up, 0, width), {}, {}, own + spec.expert.gate});
    builder_.add_matrix({inputs, width, slice_rows(gate_up, width, width), {}, {}, own + spec.expert.up});
    last = builder_.add_matrix(
        {width, inputs, one_of("down_proj", expert, inputs, width), {}, {}, own + spec.expert.down});
  }
  return last + 1 - 3 * experts;
}

MatrixId WeightReader::experts(const std::string& name, const ExpertsSpec& spec, int inputs) {
  const std::string prefix = name + ".experts.";
  MatrixId first = 0;
  if (!has(prefix + "0") && checkpoint_.find(prefix + "gate_up_proj") != nullptr) {
    first = stacked_experts(prefix, spec, inputs);
  } else {
    first = mlp(prefix + "0.", spec.expert, inputs);
    for (int e = 1; e < spec.routing.experts; ++e) mlp(prefix + std::to_string(e) + ".", spec.expert, inputs);
  }
  if (spec.shared_width > 0) {
    MlpSpec shared = spec.expert;
    shared.width = spec.shared_width;
    mlp(name + ".shared_expert.", shared, inputs);
  }
  return first;
}

NormWeights WeightReader::norm(const std::string& prefix, const NormSpec& spec, int width) {
  const std::string name = prefix + spec.tensor;
  if (used_.insert(name).second) {
    const Tensor& stored = checkpoint_.require_floats(name + ".weight", {{width}});
    norms_.emplace(name, builder_.add_vector(norm_weight(stored, spec.plus_one)));
  }
  return {norms_.at(name), spec.eps};
}

VectorId WeightReader::vector(const std::string& tensor, std::initializer_list<Shape> shapes) {
  used_.emplace(module_of(tensor));
  return builder_.add_vector(checkpoint_.require_floats(tensor, shapes));
}

const Tensor* WeightReader::find_unused(const std::string& prefix) const {
  for (const auto& [name, tensor] : checkpoint_.tensors) {
    const bool weights = name.ends_with(".weight") || name.ends_with(".trellis");
    if (weights && name.starts_with(prefix) && !used_.contains(module_of(name))) return &tensor;
  }
  return nullptr;
}

}  // namespace trelliq
