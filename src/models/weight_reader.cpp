#include "models/weight_reader.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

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

MatrixId WeightReader::embedding(const std::string& name, int vocab_size, int width) {
  if (const Tensor* quantized = checkpoint_.find(name + ".trellis")) {
    throw CheckpointError(quantized->label() +
                          " is a quantized embedding, which is not supported. Use a "
                          "quantization of this model that keeps the embedding in 16 bits.");
  }
  const Tensor& table = checkpoint_.require_floats(name + ".weight", {{vocab_size, width}});
  return builder_.add_matrix({width, vocab_size, table, {}, {}});
}

MatrixId WeightReader::matrix(const std::string& name, int inputs, int outputs) {
  if (!matrices_.contains(name)) matrices_.emplace(name, builder_.add_matrix(read(name, inputs, outputs)));
  return matrices_.at(name);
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

MatrixId WeightReader::stacked_experts(const std::string& prefix, int experts, int inputs, int width) {
  const Tensor& gate_up = checkpoint_.require_floats(prefix + "gate_up_proj", {{experts, 2 * width, inputs}});
  const Tensor& down = checkpoint_.require_floats(prefix + "down_proj", {{experts, inputs, width}});
  MatrixId last = 0;
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    builder_.add_matrix({inputs, width, slice_rows(gate_up, 2 * expert * width, width), {}, {}});
    builder_.add_matrix({inputs, width, slice_rows(gate_up, (2 * expert + 1) * width, width), {}, {}});
    last = builder_.add_matrix({width, inputs, slice_rows(down, expert * inputs, inputs), {}, {}});
  }
  return last + 1 - 3 * experts;
}

MatrixId WeightReader::experts(const std::string& name, const ExpertsSpec& spec, int inputs) {
  const std::string prefix = name + ".experts.";
  MatrixId first = 0;
  if (!has(prefix + "0") && checkpoint_.find(prefix + "gate_up_proj") != nullptr) {
    first = stacked_experts(prefix, spec.routing.experts, inputs, spec.expert.width);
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
