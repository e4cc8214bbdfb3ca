#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "models/program.hpp"

namespace trelliq {

/// Finds a model's weights in a checkpoint, checks their shapes, and adds each to a program once.
/// Names are those of modules, without ".weight", unless they are called tensors.
class WeightReader {
 public:
  WeightReader(const Checkpoint& checkpoint, ProgramBuilder& builder) : checkpoint_(checkpoint), builder_(builder) {}

  [[nodiscard]] bool has(const std::string& name) const { return has_matrix(checkpoint_, name); }

  MatrixId embedding(const std::string& name, int vocab_size, int width);
  MatrixId matrix(const std::string& name, int inputs, int outputs);
  /// A convolution whose kernel, of this shape for each output, covers its input exactly.
  MatrixId convolution(const std::string& name, const Shape& kernel, int outputs);
  /// One that, unless it is quantized, is stored [inputs, outputs], as `name`.weight or `name`_weight.
  MatrixId transposed(const std::string& name, int inputs, int outputs);
  /// Number `part` of the three square matrices that `fused` was split into. Its bias may have stayed with the latter.
  MatrixId split(const std::string& name, const std::string& fused, int part, int width);
  /// One matrix with the outputs of two, if they can be stacked.
  std::optional<MatrixId> stacked(const std::array<std::string, 2>& names, int inputs, std::array<int, 2> outputs);
  /// All the matrices of op::Experts, from the block `name`. Returns the first.
  MatrixId experts(const std::string& name, const ExpertsSpec& spec, int inputs);
  NormWeights norm(const std::string& prefix, const NormSpec& spec, int width);
  VectorId vector(const std::string& tensor, std::initializer_list<Shape> shapes);

  /// Weights under `prefix` that nothing has asked for, if there are any.
  [[nodiscard]] const Tensor* find_unused(const std::string& prefix) const;

 private:
  [[nodiscard]] bool is_quantized(const std::string& name) const;
  Matrix read(const std::string& name, int inputs, int outputs);
  MatrixId mlp(const std::string& prefix, const MlpSpec& spec, int inputs);
  MatrixId stacked_experts(const std::string& prefix, const ExpertsSpec& spec, int inputs);

  const Checkpoint& checkpoint_;
  ProgramBuilder& builder_;
  std::map<std::string, MatrixId> matrices_;
  std::map<std::string, VectorId> norms_;
  std::set<std::string, std::less<>> used_;
};

}  // namespace trelliq
