#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "core/half.hpp"

namespace trelliq::test {
namespace {

using exl3::kBlock;
using exl3::kTile;

double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Vector scaled(Vector x, const std::vector<float>& scales) {
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= scales[i];
  return x;
}

Vector times(const Vector& x, const Rows& matrix) {
  Vector y(matrix.front().size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    for (std::size_t j = 0; j < y.size(); ++j) y[j] += x[i] * matrix[i][j];
  }
  return y;
}

/// [inputs][outputs].
Rows plain_weights(const Matrix& matrix) {
  const std::vector<float> stored = matrix.weights.floats();
  Rows weights(matrix.inputs, Vector(matrix.outputs));
  for (int i = 0; i < matrix.inputs; ++i) {
    for (int j = 0; j < matrix.outputs; ++j) weights[i][j] = stored[j * matrix.weights.shape[1] + i];
  }
  return weights;
}

double to_half(double value) { return half_to_float(float_to_half(static_cast<float>(value))); }

double largest_size(const Vector& x) { return std::max(std::ranges::max(x), -std::ranges::min(x)); }

Vector through_fp8(Vector x) {
  const double scale = to_half(largest_size(x) / 448);
  for (double& value : x) {
    const double code = std::clamp(value / scale, -448.0, 448.0);
    const double step = std::exp2(std::max(std::floor(std::log2(std::abs(code))), -6.0) - 3);
    value = std::nearbyint(code / step) * step * scale;
  }
  return x;
}

/// Transforms each block of this size.
template <unsigned kSize>
Vector hadamard(const Vector& x) {
  static const Rows kMatrix = [] {
    Rows matrix(kSize, Vector(kSize));
    for (unsigned i = 0; i < kSize; ++i) {
      for (unsigned j = 0; j < kSize; ++j) matrix[i][j] = std::popcount(i & j) % 2 == 0 ? 1 : -1;
    }
    return matrix;
  }();
  Vector y;
  for (auto block = x.begin(); block != x.end(); block += kSize) {
    std::ranges::copy(times(Vector(block, block + kSize), kMatrix), std::back_inserter(y));
  }
  // Last, so that a sum of 0 is exact: it lies between two of the cache's codes.
  for (double& value : y) value /= std::sqrt(kSize);
  return y;
}

Vector through_integers(const Vector& x, int bits) {
  const double half = 1 << (bits - 1);
  const double gaussian_step = bits == 2 ? 0.9957 : bits == 3 ? 0.5860 : 0.3352;
  Vector out;
  for (std::size_t first = 0; first < x.size(); first += 32) {
    Vector group(32);
    std::copy_n(x.begin() + first, std::min<std::size_t>(32, x.size() - first), group.begin());
    group = hadamard<32>(group);
    const double step = std::min(largest_size(group) / half, gaussian_step * std::sqrt(dot(group, group) / 32));
    Vector levels;
    for (const double value : group) levels.push_back(std::clamp(std::floor(value / step), -half, half - 1) + 0.5);
    const double scale = to_half(dot(group, levels) / dot(levels, levels));
    for (const double value : hadamard<32>(levels)) out.push_back(value * scale);
  }
  out.resize(x.size());
  return out;
}

/// What a cache gives back for each token. Rounding to fp16 is left to the tolerance.
Rows as_cached(Rows rows, CacheKind kind, int bits) {
  for (Vector& row : rows) {
    if (kind == CacheKind::kFp8) row = through_fp8(row);
    if (kind == CacheKind::kIntegers) row = through_integers(row, bits);
  }
  return rows;
}

class Interpreter {
 public:
  Interpreter(const Program& program, std::span<const TokenId> tokens, CacheFormat cache)
      : program_(program), tokens_(tokens), cache_(cache), buffers_(program.buffers.size()) {}

  Rows run() {
    for (const Op& op : program_.ops) {
      buffers_[output_of(op)] = std::visit([this](const auto& operation) { return compute(operation); }, op);
    }
    return buffers_[program_.result];
  }

 private:
  template <class Function>
  [[nodiscard]] Rows each_row(const Function& function) const {
    Rows rows;
    for (int row = 0; row < std::ssize(tokens_); ++row) rows.push_back(function(row));
    return rows;
  }

  template <class Function>
  [[nodiscard]] Rows each_element(BufferId a, BufferId b, const Function& function) const {
    return each_row([&](int row) {
      Vector out(buffers_[a][row].size());
      std::ranges::transform(buffers_[a][row], buffers_[b][row], out.begin(), function);
      return out;
    });
  }

  [[nodiscard]] Vector normed(Vector x, const NormWeights& norm) const {
    const double size = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + norm.eps);
    for (double& value : x) value /= size;
    return scaled(x, program_.vectors[norm.weight].floats());
  }

  [[nodiscard]] Rows compute(const op::Embed& embed) const {
    const Matrix& matrix = program_.matrices[embed.table];
    const std::vector<float> table = matrix.weights.floats();
    return each_row([&](int row) {
      const auto first = table.begin() + tokens_[row] * matrix.weights.shape[1];
      return Vector(first, first + matrix.inputs);
    });
  }

  /// The whole sequence counts as its prompt.
  [[nodiscard]] Rows compute(const op::Rotations& rotations) const {
    const RopeSpec& rope = program_.ropes[rotations.rope];
    const auto length = static_cast<double>(tokens_.size());
    const bool stretched = length > rope.stretch.trained_length;
    const double factor = rope.stretch.ntk_factor;
    const double base_ratio = stretched && factor != 0 ? factor * length / rope.stretch.trained_length - factor + 1 : 1;
    return each_row([&](int position) {
      Vector out;
      for (int pair = 0; pair < rope.pairs(); ++pair) {
        const double frequency = (stretched ? rope.long_frequencies : rope.frequencies)[pair];
        const double angle = position * frequency * std::pow(base_ratio, -pair / (rope.pairs() - 1.0));
        out.insert(out.end(), {rope.amplitude * std::cos(angle), rope.amplitude * std::sin(angle)});
      }
      return out;
    });
  }

  [[nodiscard]] Rows compute(const op::RmsNorm& norm) const {
    return each_row([&](int row) { return normed(buffers_[norm.in][row], norm.norm); });
  }

  [[nodiscard]] Rows compute(const op::Linear& linear) const {
    const Matrix& matrix = program_.matrices[linear.matrix];
    const Rows weights = matrix.trellis ? decode_trellis(matrix) : plain_weights(matrix);
    const std::vector<float> bias = matrix.bias ? matrix.bias->floats() : std::vector<float>(matrix.outputs);
    return each_row([&](int row) {
      Vector x = buffers_[linear.in][row];
      x.resize(weights.size());
      if (matrix.trellis) x = hadamard<kBlock>(scaled(x, read_scales(matrix.trellis->input_scales)));
      Vector y = times(x, weights);
      if (matrix.trellis) y = scaled(hadamard<kBlock>(y), read_scales(matrix.trellis->output_scales));
      y.resize(matrix.outputs);
      for (int j = 0; j < matrix.outputs; ++j) y[j] += bias[j];
      return y;
    });
  }

  [[nodiscard]] Rows compute(const op::Gate& gate) const {
    return each_element(gate.gate, gate.up, [&](double x, double up) {
      if (gate.activation == Activation::kSilu) return x / (1 + std::exp(-x)) * up;
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) * up;
    });
  }

  [[nodiscard]] Rows compute(const op::Add& add) const { return each_element(add.a, add.b, std::plus()); }

  [[nodiscard]] Rows compute(const op::SelectRows& select) const { return buffers_[select.in]; }

  /// One head of q, k or v at every position.
  [[nodiscard]] Rows head_of(const op::Attention& attention, BufferId buffer, std::ptrdiff_t head,
                             const std::optional<NormWeights>& norm, std::optional<BufferId> rotations) const {
    return each_row([&](int row) {
      const auto first = buffers_[buffer][row].begin() + head * attention.shape.head_dim;
      Vector x(first, first + attention.shape.head_dim);
      if (norm) x = normed(x, *norm);
      const Vector turn = rotations ? buffers_[*rotations][row] : Vector();
      const std::size_t pairs = turn.size() / 2;
      Vector out = x;
      for (std::size_t i = 0; i < pairs; ++i) {
        out[i] = x[i] * turn[2 * i] - x[pairs + i] * turn[2 * i + 1];
        out[pairs + i] = x[i] * turn[2 * i + 1] + x[pairs + i] * turn[2 * i];
      }
      return out;
    });
  }

  [[nodiscard]] Rows compute(const op::Attention& attention) const {
    const AttentionShape& shape = attention.shape;
    Rows out(tokens_.size());
    for (int head = 0; head < shape.heads; ++head) {
      const int kv_head = head / (shape.heads / shape.kv_heads);
      const Rows q = head_of(attention, attention.q, head, attention.q_norm, attention.rotations);
      const Rows k = as_cached(head_of(attention, attention.k, kv_head, attention.k_norm, attention.rotations),
                               cache_.kind, cache_.key_bits);
      const Rows v = as_cached(head_of(attention, attention.v, kv_head, {}, {}), cache_.kind, cache_.value_bits);
      for (int row = 0; row < std::ssize(out); ++row) {
        Vector weights(row + 1, -INFINITY);
        for (int key = std::max(0, row + 1 - shape.window); key <= row; ++key)
          weights[key] = dot(q[row], k[key]) * shape.scale;
        std::ranges::transform(log_softmax(weights), weights.begin(), [](double log) { return std::exp(log); });
        std::ranges::copy(times(weights, v), std::back_inserter(out[row]));
      }
    }
    return out;
  }

  const Program& program_;
  std::span<const TokenId> tokens_;
  CacheFormat cache_;
  std::vector<Rows> buffers_;
};

}  // namespace

Rows decode_trellis(const Matrix& matrix) {
  const exl3::Format format = matrix.trellis.value().format;
  const auto stored = matrix.weights.values<std::uint32_t>();
  std::span words(stored);
  Rows weights(matrix.padded_inputs(), Vector(matrix.padded_outputs()));
  for (int input = 0; input < matrix.padded_inputs(); input += kTile) {
    for (int output = 0; output < matrix.padded_outputs();
         output += kTile, words = words.subspan(format.tile_words())) {
      const auto tile = exl3::decode_tile(format, words);
      for (int i = 0; i < kTile * kTile; ++i)
        weights[input + i / kTile][output + i % kTile] = half_to_float(tile.at(i));
    }
  }
  return weights;
}

Rows run_reference(const Program& program, std::span<const TokenId> tokens, CacheFormat cache) {
  return Interpreter(program, tokens, cache).run();
}

Vector log_softmax(const Vector& logits) {
  const double best = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - best);
  const double log_total = best + std::log(total);
  Vector out = logits;
  for (double& value : out) value -= log_total;
  return out;
}

double relative_error(const Vector& actual, const Vector& expected) {
  Vector difference(expected.size());
  std::ranges::transform(actual, expected, difference.begin(), std::minus());
  return std::sqrt(dot(difference, difference) / std::max(dot(expected, expected), 1e-300));
}

double kl_divergence(const Vector& expected, Vector actual) {
  actual.resize(expected.size());
  const Vector p = log_softmax(expected);
  const Vector q = log_softmax(actual);
  double sum = 0;
  for (std::size_t i = 0; i < p.size(); ++i) sum += std::exp(p[i]) * (p[i] - q[i]);
  return sum;
}

}  // namespace trelliq::test
