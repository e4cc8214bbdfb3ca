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
using StateId = int;
using HistoryId = int;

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

/// Channels of a buffer. In a delta net, those of key head g, or of its value heads in turn, start at
/// offset + g * stride.
struct Slice {
  BufferId buffer = 0;
  int offset = 0;
  int stride = 0;
};

namespace op {

/// out = table[token].
struct Embed {
  MatrixId table;
  BufferId out;
};

/// out = amplitude * (cos, sin) of each pair's angle at the row's position on its axis, interleaved.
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
  /// If so, `q` has twice the channels, each head's query and then its gate, and out = attention * sigmoid(gate).
  bool gated;
  CacheId cache;
  BufferId out;
};

/// Only appends k and v to the cache, as Attention would. Another pass attends to them.
struct CacheKeys {
  BufferId k;
  BufferId v;
  std::optional<BufferId> rotations;
  std::optional<NormWeights> k_norm;
  AttentionShape shape;
  CacheId cache;
};

/// For each value head, with a state S [key_dim, value_dim] that starts at zero:
///
///   q, k, v = silu(a causal convolution over tokens of each channel);  k /= |k|;  q /= |q| * sqrt(key_dim)
///   S *= exp(-exp(a_log) * softplus(a + dt_bias));  S += outer(k, sigmoid(b) * (v - k @ S))
///   out = rms_norm(q @ S) * silu(z)
struct DeltaNet {
  Slice q;  ///< The offsets and strides of these four are multiples of 4.
  Slice k;
  Slice v;
  Slice z;
  Slice a;  ///< One channel for each value head, as has b.
  Slice b;
  VectorId conv;  ///< [shape.channels()][conv_width], the oldest token first.
  VectorId a_log;
  VectorId dt_bias;
  NormWeights norm;
  DeltaShape shape;
  StateId state;
  BufferId out;
};

/// out = the weighted sum of the chosen experts' down(activation(gate(in)) * up(in)), plus the shared expert's.
struct Experts {
  BufferId in;
  BufferId router;  ///< Its first channels are the experts' logits.
  Routing routing;
  /// Expert e's gate, up and down are the three from first_matrix + 3e on. Each may have its own format.
  MatrixId first_matrix;
  bool shared;                       ///< Whether one more follows them, of any width, that every row uses.
  std::optional<Slice> shared_gate;  ///< One channel, whose sigmoid is that one's weight.
  Activation activation;
  BufferId out;

  [[nodiscard]] int matrices() const { return 3 * (routing.experts + (shared ? 1 : 0)); }
};

/// out = a's channels, then b's. a's width is a multiple of 4.
struct Concat {
  BufferId a;
  BufferId b;
  BufferId out;
};

/// out = a value for the token before the row's; zeros at index 0. It comes from `in` if the step has that token, and
/// else from what Keep stored in an earlier step. Without `in`, a sequence must have only one row in the step.
struct Recall {
  std::optional<BufferId> in;
  HistoryId history;
  BufferId out;
};

/// Stores `in` in the sequence's slot, for as far back as a step may start. It comes after the pass's Recall.
struct Keep {
  BufferId in;
  HistoryId history;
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

using Op = std::variant<op::Embed, op::Rotations, op::RmsNorm, op::Linear, op::Attention, op::CacheKeys, op::DeltaNet,
                        op::Experts, op::Concat, op::Recall, op::Keep, op::Gate, op::Add, op::SelectRows>;

/// Each is listed once.
std::vector<BufferId> inputs_of(const Op& op);
/// None if it only changes the cache or the state.
std::optional<BufferId> output_of(const Op& op);

/// What one step runs. A program's passes share its weights, cache and state, but no buffer.
struct Pass {
  std::vector<Op> ops;
  BufferId result = 0;  ///< A selected buffer: what a step samples from or returns.
};

constexpr int kMainPass = 0;
/// The MTP layer, if it is loaded: given a token that the main pass hasn't computed, it guesses the next. A step has
/// one row for each sequence. The main pass keeps its cache and history up to date, and overwrites what it wrote.
constexpr int kDraftPass = 1;

struct Program {
  std::vector<Matrix> matrices;
  std::vector<Tensor> vectors;
  std::vector<RopeSpec> ropes;
  std::vector<CacheLayer> cache_layers;
  // What a sequence's slot holds.
  std::vector<DeltaShape> states;
  std::vector<int> histories;  ///< Their widths.
  std::vector<Buffer> buffers;
  std::vector<Pass> passes;  ///< Their results have one width.

  [[nodiscard]] int result_width() const { return buffers[passes.front().result].width; }
  /// For each buffer of a pass, the index of the last operation that reads it; ops.size() for the result.
  [[nodiscard]] std::vector<int> last_reads(const Pass& pass) const;
  [[nodiscard]] std::int64_t weight_bytes() const;
};

/// Appends operations, checking that their operands agree. Each method returns the buffer that it writes.
class ProgramBuilder {
 public:
  MatrixId add_matrix(Matrix matrix);
  VectorId add_vector(Tensor tensor);
  HistoryId add_history(int width);

  BufferId embed(MatrixId table);
  /// Layers of a pass that rotate alike share one buffer.
  BufferId rotations(const RopeSpec& rope);
  BufferId rms_norm(BufferId in, NormWeights norm);
  BufferId linear(BufferId in, MatrixId matrix);
  /// Fills in `out`, and `cache` with a new layer unless it is given one that cache_keys() made.
  BufferId attention(op::Attention attention, std::optional<CacheId> cache = {});
  /// Fills in `cache` with a new layer, and returns that.
  CacheId cache_keys(op::CacheKeys keys);
  /// Fills in `state` and `out`.
  BufferId delta_net(op::DeltaNet net);
  /// Fills in `out`.
  BufferId experts(op::Experts experts);
  BufferId concat(BufferId a, BufferId b);
  BufferId recall(std::optional<BufferId> in, HistoryId history);
  void keep(BufferId in, HistoryId history);
  BufferId gate(BufferId gate, BufferId up, Activation activation);
  BufferId add(BufferId a, BufferId b);
  BufferId select_rows(BufferId in);

  /// The operations that follow make up the next pass.
  void end_pass(BufferId result);
  /// Ends the last pass.
  Program finish(BufferId result) &&;

 private:
  template <class Operation>
  BufferId append(Operation operation, Buffer out);
  [[nodiscard]] const Buffer& buffer(BufferId id) const;
  void expect(BufferId id, Buffer wanted) const;
  void expect_channels(BufferId id, int least) const;
  void expect_keys(BufferId k, BufferId v, std::optional<BufferId> rotations, const AttentionShape& shape) const;
  void require(bool holds, const char* what) const;

  Program program_;
  std::vector<Op> ops_;        // Of the pass being built.
  BufferId first_buffer_ = 0;  // Likewise.
};

struct LowerOptions {
  bool mtp = false;  ///< Whether to load the MTP layer, as kDraftPass. If it isn't stored, that is an error.
};

/// Lowers a model to its logits, checking every tensor that it needs against the spec.
Program lower(const ModelSpec& model, const Checkpoint& checkpoint, const LowerOptions& options = {});

/// Whether the checkpoint stores a whole MTP layer. Configs announce one regardless.
bool has_mtp(const ModelSpec& model, const Checkpoint& checkpoint);

}  // namespace trelliq
