// A slot has each head's matrix as it was after the folded tokens, and a log of the later ones' updates. A step replays
// the log and then goes on token by token, in the slot as far as it folds and from there in a copy.

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/operations.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::cpu {
namespace {

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

void scale_to_length(float* x, int count, double length) {
  double squares = kDeltaUnitEps;
  for (int i = 0; i < count; ++i) squares += double{x[i]} * x[i];
  const auto scale = static_cast<float>(length / std::sqrt(squares));
  for (int i = 0; i < count; ++i) x[i] *= scale;
}

void check_folding(const Row& first, int end) {
  if (first.folded <= first.index && first.index <= first.folded + kRewindTokens && first.folded <= first.fold_to &&
      first.fold_to <= end && end <= first.fold_to + kRewindTokens) {
    return;
  }
  throw Error(concat("A step from token ", first.index, " up to ", end, " can't take a recurrent state from ",
                     first.folded, " folded tokens to ", first.fold_to, "."));
}

class DeltaNetRun {
 public:
  DeltaNetRun(const StepWorkspace& work, const op::DeltaNet& net)
      : work_(work),
        net_(net),
        shape_(net.shape),
        layout_(work.pages.state.nets[net.state]),
        channels_(shape_.channels()),
        keys_(shape_.key_heads * shape_.key_dim) {}

  /// Copies a row's q, k and v into the convolution's order.
  void gather(int row) const {
    float* to = inputs(row);
    const auto append = [&](const Slice& slice, int count) {
      for (int key_head = 0; key_head < shape_.key_heads; ++key_head)
        to = std::copy_n(at(slice, row, key_head), count, to);
    };
    append(net_.q, shape_.key_dim);
    append(net_.k, shape_.key_dim);
    append(net_.v, shape_.group() * shape_.value_dim);
  }

  void convolve(int row) const {
    const float* weights = work_.loaded.vectors[net_.conv].data();
    const int width = shape_.conv_width;
    const int index = work_.row(row).index;
    float* out = convolved(row);
    std::fill_n(out, channels_, 0.0F);
    for (int back = std::min(width - 1, index); back >= 0; --back) {
      const float* in =
          row - back >= work_.sequence_of(row).begin ? inputs(row - back) : kept_inputs(row, index - back);
      for (int c = 0; c < channels_; ++c) out[c] += weights[c * width + width - 1 - back] * in[c];
    }
    for (int c = 0; c < channels_; ++c) out[c] *= logistic(out[c]);
    for (int first = 0; first < keys_; first += shape_.key_dim) {
      scale_to_length(out + first, shape_.key_dim, 1 / std::sqrt(shape_.key_dim));
      scale_to_length(out + keys_ + first, shape_.key_dim, 1);
    }
  }

  /// Only once every row has been convolved.
  void keep_inputs(int row) const {
    if (row + kConvRing < work_.sequence_of(row).end) return;
    std::copy_n(inputs(row), channels_, kept_inputs(row, work_.row(row).index));
  }

  void advance(RowRange rows, int head, float* scratch) const {
    const Row& first = work_.row(rows.begin);
    float* matrix = work_.slot(rows.begin) + layout_.heads + head * layout_.head_floats;
    float* log = matrix + layout_.matrix_floats;
    if (first.folded == 0) std::fill_n(matrix, layout_.matrix_floats, 0.0F);
    for (int index = first.folded; index < first.index + rows.end - rows.begin; ++index) {
      if (index == first.fold_to) {
        std::copy_n(matrix, layout_.matrix_floats, scratch);
        matrix = scratch;
      }
      float* entry = log + index % kRewindTokens * layout_.entry_floats;
      if (index < first.index) {
        work_.loaded.kernels.delta_replay(logged(matrix, entry));
      } else {
        step(rows.begin + index - first.index, head, matrix, entry);
      }
    }
  }

 private:
  [[nodiscard]] const float* at(const Slice& slice, int row, int key_head) const {
    return work_.at(slice.buffer, row) + slice.offset + key_head * slice.stride;
  }
  [[nodiscard]] float* inputs(std::int64_t row) const { return work_.temporary() + 2 * row * channels_; }
  [[nodiscard]] float* convolved(int row) const { return inputs(row) + channels_; }
  [[nodiscard]] float* kept_inputs(int row, int index) const {
    return work_.slot(row) + layout_.inputs + index % kConvRing * channels_;
  }

  [[nodiscard]] DeltaToken logged(float* matrix, float* entry) const {
    const float* key = entry + layout_.padded_values;
    return {matrix, shape_.key_dim, layout_.padded_values, key, entry, key[shape_.key_dim]};
  }

  void step(int row, int head, float* matrix, float* entry) const {
    const std::vector<std::vector<float>>& vectors = work_.loaded.vectors;
    const int key_head = head / shape_.group();
    const int within = head % shape_.group();
    const float* query = convolved(row) + key_head * shape_.key_dim;
    float* decay = std::copy_n(query + keys_, shape_.key_dim, entry + layout_.padded_values);
    const float rate = softplus(at(net_.a, row, key_head)[within] + vectors[net_.dt_bias][head]);
    *decay = std::exp(-std::exp(vectors[net_.a_log][head]) * rate);

    std::array<float, kMaxDeltaDim> values{};
    std::copy_n(convolved(row) + 2 * keys_ + head * shape_.value_dim, shape_.value_dim, values.data());
    work_.loaded.kernels.delta_step(logged(matrix, entry),
                                    {query, logistic(at(net_.b, row, key_head)[within]), values.data()});

    float* out = work_.at(net_.out, row) + head * shape_.value_dim;
    rms_norm(values.data(), vectors[net_.norm.weight], net_.norm.eps, out);
    const float* z = at(net_.z, row, key_head) + within * shape_.value_dim;
    for (int i = 0; i < shape_.value_dim; ++i) out[i] *= z[i] * logistic(z[i]);
  }

  const StepWorkspace& work_;
  const op::DeltaNet& net_;
  const DeltaShape& shape_;
  const DeltaLayout& layout_;
  int channels_;
  int keys_;  // The channels of q, and of k.
};

}  // namespace

std::int64_t temporary_floats(const Program& /*program*/, const op::DeltaNet& net, int rows) {
  return std::int64_t{2} * rows * net.shape.channels();
}

void run(StepWorkspace& work, const op::DeltaNet& net) {
  for (const RowRange& rows : work.sequences()) check_folding(work.row(rows.begin), work.row(rows.end - 1).index + 1);
  const DeltaNetRun net_run(work, net);
  work.for_each(work.rows(), [&](int row, int) { net_run.gather(row); });
  work.for_each(work.rows(), [&](int row, int) { net_run.convolve(row); });
  work.for_each(work.rows(), [&](int row, int) {
    net_run.keep_inputs(row);
    work.zero_padding(net.out, row);
  });
  const int heads = net.shape.value_heads;
  work.for_each(static_cast<int>(work.sequences().size()) * heads, [&](int job, int thread) {
    net_run.advance(work.sequences()[job / heads], job % heads, work.scratch(thread));
  });
}

}  // namespace trelliq::cpu
