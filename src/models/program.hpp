#pragma once

// A Program is what backends run: a flat list of operations over buffers. A buffer is one row of fp32 values for each
// token of a step, and is written by exactly one operation, so a backend is free to fuse operations, to reuse storage
// and to leave a buffer unstored.

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "checkpoint/matrix.hpp"
#include "models/spec.hpp"

namespace trelliq {

// Indices into the lists of a Program.
using BufferId = int;
using MatrixId = int;
using VectorId = int;
using RopeId = int;
using CacheId = int;

struct Buffer {
  int width = 0;
  bool selected = false;  ///< Whether it has a row only for each output of the step, not for each token.
};

/// The keys and values that one attention operation keeps for each token.
struct CacheLayer {
  int kv_heads = 0;
  int head_dim = 0;
};

struct NormWeights {
  VectorId weight = 0;
  float eps = 0;
};

namespace op {

/// out = table[token].
struct Embed {
  MatrixId table;
  BufferId out;
};

/// out = amplitude * (cos, sin) of each pair's angle at the row's position, interleaved.
struct Rotations {
  RopeId rope;
  BufferId out;
};

/// out = in * weight / sqrt(mean(in^2) + eps).
struct RmsNorm {
  BufferId in;
  NormWeights norm;
  BufferId out;
};

/// out = matrix(in), as Matrix defines it.
struct Linear {
  BufferId in;
  MatrixId matrix;
  BufferId out;
};

/// Norms and rotates each head of q and k, appends k and v to the cache, and attends to the row's own sequence.
struct Attention {
  BufferId q;
  BufferId k;
  BufferId v;
  std::optional<BufferId> rotations;
  std::optional<NormWeights> q_norm;
  std::optional<NormWeights> k_norm;
  AttentionShape shape;
  CacheId cache;
  BufferId out;
};

/// out = activation(gate) * up.
struct Gate {
  BufferId gate;
  BufferId up;
  Activation activation;
  BufferId out;
};

struct Add {
  BufferId a;
  BufferId b;
  BufferId out;
};

/// Keeps the rows that the step has outputs for, so that the head isn't run on a whole prompt.
struct SelectRows {
  BufferId in;
  BufferId out;
};

}  // namespace op

using Op =
    std::variant<op::Embed, op::Rotations, op::RmsNorm, op::Linear, op::Attention, op::Gate, op::Add, op::SelectRows>;

std::vector<BufferId> inputs_of(const Op& op);
BufferId output_of(const Op& op);

struct Program {
  std::vector<Matrix> matrices;
  std::vector<Tensor> vectors;
  std::vector<RopeSpec> ropes;
  std::vector<CacheLayer> cache_layers;
  std::vector<Buffer> buffers;
  std::vector<Op> ops;
  BufferId result = 0;  ///< A selected buffer: what a step samples from or returns.

  [[nodiscard]] int result_width() const { return buffers[result].width; }
  /// For each buffer, the index of the last operation that reads it; ops.size() for the result.
  [[nodiscard]] std::vector<int> last_reads() const;
  [[nodiscard]] std::int64_t weight_bytes() const;
};

/// Appends operations, checking that their operands agree. Each method returns the buffer that it writes.
class ProgramBuilder {
 public:
  MatrixId add_matrix(Matrix matrix);
  VectorId add_vector(Tensor tensor);

  BufferId embed(MatrixId table);
  /// Layers that rotate alike share one buffer.
  BufferId rotations(const RopeSpec& rope);
  BufferId rms_norm(BufferId in, NormWeights norm);
  BufferId linear(BufferId in, MatrixId matrix);
  /// Fills in `cache` and `out`.
  BufferId attention(op::Attention attention);
  BufferId gate(BufferId gate, BufferId up, Activation activation);
  BufferId add(BufferId a, BufferId b);
  BufferId select_rows(BufferId in);

  Program finish(BufferId result) &&;

 private:
  template <class Operation>
  BufferId append(Operation operation, Buffer out);
  void expect(BufferId id, Buffer wanted) const;

  Program program_;
};

/// Lowers a model to its logits, checking every tensor that it needs against the spec.
Program lower(const ModelSpec& model, const Checkpoint& checkpoint);

}  // namespace trelliq
