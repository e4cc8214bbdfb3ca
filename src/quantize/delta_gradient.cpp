#include "quantize/tape.hpp"

namespace trelliq::quantize {
namespace {

/// Channels of one sequence after the convolution and its activation and, for q and k, at their given length.
class Convolved {
 public:
  Convolved(ConstGridView raw, ConstGridView taps, float length = 0)
      : values(raw.rows, raw.columns),
        gradient(raw.rows, raw.columns),
        slopes_(raw.rows, raw.columns),
        scales_(raw.rows, 1.0F),
        taps_(taps),
        length_(length) {
    for (int token = 0; token < raw.rows; ++token) {
      for (int channel = 0; channel < raw.columns; ++channel) {
        float sum = 0;
        for_each_tap(token, channel, [&](int earlier, float tap) { sum += tap * raw[earlier][channel]; });
        const auto [value, slope] = activate(Activation::kSilu, sum);
        values[token][channel] = value;
        slopes_[token][channel] = slope;
      }
      if (length > 0) scales_[token] = length / std::sqrt(dot(values[token], values[token]) + kDeltaUnitEps);
      scale_by(values[token], scales_[token]);
    }
  }

  void pull_back_into(GridView raw_gradient) {
    for (int token = 0; token < values.rows(); ++token) {
      const Floats own = gradient[token];
      if (length_ > 0) add_scaled(own, values[token], -dot(own, values[token]) / (length_ * length_));
      for (int channel = 0; channel < values.columns(); ++channel) {
        const float at_sum = own[channel] * scales_[token] * slopes_[token][channel];
        for_each_tap(token, channel, [&](int earlier, float tap) { raw_gradient[earlier][channel] += tap * at_sum; });
      }
    }
  }

  Grid values;
  Grid gradient;

 private:
  template <class Use>
  void for_each_tap(int token, int channel, const Use& use) const {
    for (int back = 0; back < taps_.columns && back <= token; ++back) {
      use(token - back, taps_[channel][taps_.columns - 1 - back]);
    }
  }

  Grid slopes_;
  std::vector<float> scales_;
  ConstGridView taps_;
  float length_;
};

/// The recurrence of one value head over one sequence. Its state is [key_dim][value_dim].
class Recurrence {
 public:
  Recurrence(Convolved& q, Convolved& k, Convolved& v)
      : q_(q),
        k_(k),
        v_(v),
        tokens_(q.values.rows()),
        keys_(k.values.columns()),
        decayed_(tokens_ * keys_, v.values.columns()),
        surprises_(v.values),
        decays(tokens_),
        strengths(tokens_) {}

  /// What the queries read.
  Grid forward() {
    Grid reads(tokens_, decayed_.columns());
    Grid state(keys_, decayed_.columns());
    for (int token = 0; token < tokens_; ++token) {
      scale_by(state.values(), decays[token]);
      std::ranges::copy(state.values(), decayed_[token * keys_].data());
      for (int i = 0; i < keys_; ++i) add_scaled(surprises_[token], state[i], -k_.values[token][i]);
      for (int i = 0; i < keys_; ++i) {
        add_scaled(state[i], surprises_[token], strengths[token] * k_.values[token][i]);
        add_scaled(reads[token], state[i], q_.values[token][i]);
      }
    }
    return reads;
  }

  /// Calls take(token, the gradient of its decay's logarithm, that of its strength).
  template <class Take>
  void backward(const Grid& reads_gradient, const Take& take) {
    Grid state_gradient(keys_, decayed_.columns());
    for (int token = tokens_ - 1; token >= 0; --token) {
      const ConstGridView decayed = decayed_.view().with_rows({token * keys_, keys_});
      const ConstFloats key = k_.values[token];
      const ConstFloats read = reads_gradient[token];
      const Floats value = v_.gradient[token];
      const float written_and_read = strengths[token] * dot(surprises_[token], read);
      for (int i = 0; i < keys_; ++i) {
        q_.gradient[token][i] += dot(decayed[i], read) + key[i] * written_and_read;
        add_scaled(state_gradient[i], read, q_.values[token][i]);
        k_.gradient[token][i] += strengths[token] * dot(state_gradient[i], surprises_[token]);
        add_scaled(value, state_gradient[i], key[i]);
      }
      const float at_strength = dot(value, surprises_[token]);
      scale_by(value, strengths[token]);
      float at_log_decay = 0;
      for (int i = 0; i < keys_; ++i) {
        k_.gradient[token][i] -= dot(decayed[i], value);
        add_scaled(state_gradient[i], value, -key[i]);
        at_log_decay += dot(state_gradient[i], decayed[i]);
      }
      scale_by(state_gradient.values(), decays[token]);
      take(token, at_log_decay, at_strength);
    }
  }

 private:
  Convolved& q_;
  Convolved& k_;
  Convolved& v_;
  int tokens_;
  int keys_;
  Grid decayed_;    // Each token's state, after its decay and before its update.
  Grid surprises_;  // v - k @ that.

 public:
  // To be filled in first.
  std::vector<float> decays;
  std::vector<float> strengths;
};

class DeltaGradient {
 public:
  DeltaGradient(Tape& tape, const op::DeltaNet& net, GridView gradient)
      : tape_(tape),
        net_(net),
        shape_(net.shape),
        gradient_(gradient),
        norm_(tape.program, net.norm),
        conv_(tape.program.vectors[net.conv].floats()),
        a_log_(tape.program.vectors[net.a_log].floats()),
        dt_bias_(tape.program.vectors[net.dt_bias].floats()) {}

  /// For one key head of one sequence, with the value heads that share it.
  void run(Range row, int key_head) const {
    const Channels q = channels(net_.q, row, key_head, 0, shape_.key_dim);
    const Channels k = channels(net_.k, row, key_head, 0, shape_.key_dim);
    Convolved queries(q.values, taps(key_head * shape_.key_dim), 1 / std::sqrt(static_cast<float>(shape_.key_dim)));
    Convolved keys(k.values, taps((shape_.key_heads + key_head) * shape_.key_dim), 1);
    for (int within = 0; within < shape_.group(); ++within) run_value_head(row, key_head, within, queries, keys);
    queries.pull_back_into(q.gradient);
    keys.pull_back_into(k.gradient);
  }

 private:
  struct Channels {
    ConstGridView values;
    GridView gradient;
  };

  [[nodiscard]] Channels channels(const Slice& slice, Range row, int key_head, int within, int count) const {
    const Range across = {slice.offset + key_head * slice.stride + within * count, count};
    return {tape_.values.at(slice.buffer).view().block(row, across),
            tape_.gradients.at(slice.buffer).view().block(row, across)};
  }

  [[nodiscard]] ConstGridView taps(int first_channel) const {
    return {&conv_[first_channel * shape_.conv_width], shape_.channels() - first_channel, shape_.conv_width,
            shape_.conv_width};
  }

  void run_value_head(Range row, int key_head, int within, Convolved& queries, Convolved& keys) const {
    const int head = key_head * shape_.group() + within;
    const Channels v = channels(net_.v, row, key_head, within, shape_.value_dim);
    const Channels z = channels(net_.z, row, key_head, within, shape_.value_dim);
    const Channels a = channels(net_.a, row, key_head, within, 1);
    const Channels b = channels(net_.b, row, key_head, within, 1);
    Convolved values(v.values, taps(2 * shape_.key_heads * shape_.key_dim + head * shape_.value_dim));
    Recurrence recurrence(queries, keys, values);
    const float rate = std::exp(a_log_[head]);
    for (int token = 0; token < row.count; ++token) {
      // exp(-softplus(x)) is sigmoid(-x).
      recurrence.decays[token] = std::pow(sigmoid(-a.values[token][0] - dt_bias_[head]), rate);
      recurrence.strengths[token] = sigmoid(b.values[token][0]);
    }
    const Grid reads = recurrence.forward();

    Grid normed = reads;
    Grid reads_gradient(gradient_.block(row, {head * shape_.value_dim, shape_.value_dim}));
    for (int token = 0; token < row.count; ++token) {
      norm_.apply(normed[token]);
      for (int i = 0; i < shape_.value_dim; ++i) {
        const auto [open, slope] = activate(Activation::kSilu, z.values[token][i]);
        z.gradient[token][i] += reads_gradient[token][i] * normed[token][i] * slope;
        reads_gradient[token][i] *= open;
      }
      norm_.pull_back(reads[token], reads_gradient[token]);
    }
    recurrence.backward(reads_gradient, [&](int token, float at_log_decay, float at_strength) {
      const float strength = recurrence.strengths[token];
      a.gradient[token][0] -= at_log_decay * rate * sigmoid(a.values[token][0] + dt_bias_[head]);
      b.gradient[token][0] += at_strength * strength * (1 - strength);
    });
    values.pull_back_into(v.gradient);
    tape_.shop.meter.pulse();
  }

  Tape& tape_;
  const op::DeltaNet& net_;
  const DeltaShape& shape_;
  GridView gradient_;
  RowNorm norm_;
  std::vector<float> conv_;
  std::vector<float> a_log_;
  std::vector<float> dt_bias_;
};

}  // namespace

void pull_back(Tape& tape, const op::DeltaNet& net, Grid& gradient) {
  const DeltaGradient heads(tape, net, gradient);
  const int key_heads = net.shape.key_heads;
  tape.shop.for_each(static_cast<int>(tape.text.rows.size()) * key_heads,
                     [&](int job) { heads.run(tape.text.rows[job / key_heads], job % key_heads); });
}

}  // namespace trelliq::quantize
