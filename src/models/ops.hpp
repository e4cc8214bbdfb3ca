#pragma once

// The operations of a language model's Program.

#include <cstdint>
#include <optional>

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

/// out = table[token] * scale.
struct Embed {
  MatrixId table;
  float scale;
  BufferId out;
};

/// out = in, except in rows that have a Row::embedding: its part 0 replaces `in`, and any other is added to it.
struct Inject {
  BufferId in;
  int part;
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

/// Norms and rotates each head of q and k, appends k and v to the cache, and attends to the row's own sequence:
/// the keys from shape.first_visible(index) to Row::last_visible().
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
  QueryGrowth growth = {};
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

}  // namespace trelliq
