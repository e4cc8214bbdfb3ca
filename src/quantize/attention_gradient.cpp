#include <optional>

#include "quantize/tape.hpp"

namespace trelliq::quantize {
namespace {

/// One head of q or k in one sequence, as attention takes it: normed and rotated.
class PreparedHead {
 public:
  PreparedHead(ConstGridView raw, const std::optional<RowNorm>& norm, ConstGridView rotations)
      : values(raw), gradient(raw.rows, raw.columns), raw_(raw), norm_(norm), rotations_(rotations) {
    for (int token = 0; token < raw.rows; ++token) {
      if (norm) norm->apply(values[token]);
      turn(values[token], token, 1);
    }
  }

  void pull_back_into(GridView raw_gradient) {
    for (int token = 0; token < raw_.rows; ++token) {
      turn(gradient[token], token, -1);
      if (norm_) norm_->pull_back(raw_[token], gradient[token]);
      add_scaled(raw_gradient[token], gradient[token]);
    }
  }

  Grid values;
  Grid gradient;

 private:
  void turn(Floats head, int token, float direction) const {
    const int pairs = rotations_.columns / 2;
    for (int pair = 0; pair < pairs; ++pair) {
      const float cosine = rotations_[token][2 * pair];
      const float sine = direction * rotations_[token][2 * pair + 1];
      const float first = head[pair];
      head[pair] = first * cosine - head[pairs + pair] * sine;
      head[pairs + pair] = first * sine + head[pairs + pair] * cosine;
    }
  }

  ConstGridView raw_;
  const std::optional<RowNorm>& norm_;
  ConstGridView rotations_;
};

class AttentionGradient {
 public:
  AttentionGradient(Tape& tape, const op::Attention& attention, GridView gradient)
      : tape_(tape), op_(attention), shape_(attention.shape), gradient_(gradient) {
    if (attention.q_norm) q_norm_.emplace(tape.program, *attention.q_norm);
    if (attention.k_norm) k_norm_.emplace(tape.program, *attention.k_norm);
  }

  /// For one key head of one sequence, with the query heads that share it.
  void run(const Workshop& shop, Range row, int kv_head) const {
    const ConstGridView rotations = op_.rotations ? tape_.values.at(*op_.rotations).view().with_rows(row) : GridView{};
    PreparedHead keys(head_of(tape_.values, op_.k, row, kv_head), k_norm_, rotations);
    const ConstGridView values = head_of(tape_.values, op_.v, row, kv_head);
    for (int head = kv_head * shape_.group(); head < (kv_head + 1) * shape_.group(); ++head) {
      const int q_head = op_.gated ? 2 * head : head;
      PreparedHead queries(head_of(tape_.values, op_.q, row, q_head), q_norm_, rotations);
      const Grid shares = attend(shop, queries.values, keys.values);
      const GridView mixed_gradient = gradient_.block(row, {head * shape_.head_dim, shape_.head_dim});
      if (op_.gated) pull_back_gates(row, q_head + 1, shop.product(shares, values), mixed_gradient);
      shop.multiply({head_of(tape_.gradients, op_.v, row, kv_head), turned(shares), mixed_gradient});

      Grid scores = shop.product(mixed_gradient, turned(values));
      for (int token = 0; token < row.count; ++token) {
        const float mean = dot(scores[token], shares[token]);
        const float scale = scale_at(token);
        for (int key = 0; key < row.count; ++key)
          scores[token][key] = scale * shares[token][key] * (scores[token][key] - mean);
      }
      shop.multiply({queries.gradient, scores, keys.values});
      shop.multiply({keys.gradient, turned(scores), queries.values});
      queries.pull_back_into(head_of(tape_.gradients, op_.q, row, q_head));
    }
    keys.pull_back_into(head_of(tape_.gradients, op_.k, row, kv_head));
  }

 private:
  [[nodiscard]] GridView head_of(std::map<BufferId, Grid>& buffers, BufferId buffer, Range row, int head) const {
    return buffers.at(buffer).view().block(row, {head * shape_.head_dim, shape_.head_dim});
  }

  [[nodiscard]] float scale_at(int token) const { return shape_.scale * op_.growth.at(token); }

  /// Each key's share in each query's result.
  [[nodiscard]] Grid attend(const Workshop& shop, const Grid& queries, const Grid& keys) const {
    Grid shares = shop.product(queries, turned(keys));
    for (int token = 0; token < shares.rows(); ++token) {
      const int first = shape_.first_visible(token);
      const Floats seen = shares[token].subspan(first, token + 1 - first);
      scale_by(seen, scale_at(token));
      softmax(seen);
      std::ranges::fill(shares[token].first(first), 0.0F);
      std::ranges::fill(shares[token].subspan(token + 1), 0.0F);
    }
    return shares;
  }

  void pull_back_gates(Range row, int head, const Grid& mixed, GridView gradient) const {
    const ConstGridView gates = head_of(tape_.values, op_.q, row, head);
    const GridView gate_gradient = head_of(tape_.gradients, op_.q, row, head);
    for (int token = 0; token < row.count; ++token) {
      for (int i = 0; i < shape_.head_dim; ++i) {
        const float open = sigmoid(gates[token][i]);
        gradient[token][i] *= open;
        gate_gradient[token][i] += gradient[token][i] * mixed[token][i] * (1 - open);
      }
    }
  }

  Tape& tape_;
  const op::Attention& op_;
  const AttentionShape& shape_;
  GridView gradient_;
  std::optional<RowNorm> q_norm_;
  std::optional<RowNorm> k_norm_;
};

}  // namespace

void pull_back(Tape& tape, const op::Attention& attention, Grid& gradient) {
  const AttentionGradient heads(tape, attention, gradient);
  const int kv_heads = attention.shape.kv_heads;
  const std::int64_t longest = tape.text.longest_row();
  const std::int64_t score_bytes = 2 * longest * longest * std::int64_t{sizeof(float)};
  tape.shop.share_out(
      static_cast<int>(tape.text.rows.size()) * kv_heads, score_bytes,
      [&](int job, const Workshop& own) { heads.run(own, tape.text.rows[job / kv_heads], job % kv_heads); });
}

}  // namespace trelliq::quantize
