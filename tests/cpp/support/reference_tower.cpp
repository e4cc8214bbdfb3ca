#include <cmath>
#include <numeric>
#include <stdexcept>

#include "support/reference_rows.hpp"

namespace trelliq::test {
namespace {

class TowerInterpreter : RowInterpreter {
 public:
  TowerInterpreter(const Program& tower, const Picture& picture)
      : RowInterpreter(tower), picture_(picture), result_(picture.tokens.size() * tower.embedding.parts) {}

  Rows run() && {
    for (const Op& op : program_.passes.front().ops) {
      Rows rows = std::visit([this](const auto& operation) { return this->compute(operation); }, op);
      if (const auto out = output_of(op)) buffers_[*out] = std::move(rows);
    }
    return std::move(result_);
  }

 private:
  using RowInterpreter::compute;

  template <TextOnly Operation>
  [[nodiscard]] Rows compute(const Operation& /*operation*/) const {
    throw std::logic_error("A tower has an operation of a language model.");
  }

  [[nodiscard]] Rows compute(const op::Pixels& pixels) const {
    const int side = pixels.side;
    Rows rows;
    for (const Patch& patch : picture_.patches) {
      Vector& out = rows.emplace_back(kColors * pixels.frames * side * side);
      for (int i = 0; i < std::ssize(out); ++i) {
        const int x = patch.across * side + i % side;
        const int y = patch.down * side + i / side % side;
        const int frame = i / (side * side) % pixels.frames;
        const int color = i / (side * side * pixels.frames);
        const double byte = picture_.frames.at(frame)[(y * picture_.columns * side + x) * kColors + color];
        out[i] = byte * pixels.scale.at(color) + pixels.shift.at(color);
      }
    }
    return rows;
  }

  [[nodiscard]] Rows compute(const op::Rotations& rotations) const {
    Rows rows;
    for (const Patch& patch : picture_.patches) {
      rows.push_back(rotations_at(program_.ropes[rotations.rope], {0, patch.down, patch.across}, 0));
    }
    return rows;
  }

  [[nodiscard]] Rows compute(const op::AddPositions& positions) const {
    const std::vector<float> table = program_.vectors[positions.table].floats();
    // An entry counts in full at its own place, and less and less up to its neighbours'.
    const auto share = [&](int entry, int at, int size) {
      return std::max(0.0, 1 - std::abs(entry - at * (positions.side - 1.0) / std::max(size - 1, 1)));
    };
    return each_row_of(positions.in, [&](int row) {
      const Patch& patch = picture_.patches[row];
      Vector out = buffers_[positions.in][row];
      for (int entry = 0; entry < positions.side * positions.side; ++entry) {
        const double weight = share(entry / positions.side, patch.down, picture_.rows) *
                              share(entry % positions.side, patch.across, picture_.columns);
        for (std::size_t i = 0; weight > 0 && i < out.size(); ++i) out[i] += weight * table[entry * out.size() + i];
      }
      return out;
    });
  }

  [[nodiscard]] Rows compute(const op::LayerNorm& norm) const {
    const std::vector<float> bias = program_.vectors[norm.bias].floats();
    return each_row_of(norm.in, [&](int row) {
      Vector x = buffers_[norm.in][row];
      const double mean = std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
      for (double& value : x) value -= mean;
      x = normed(x, norm.norm);
      std::ranges::transform(x, bias, x.begin(), std::plus());
      return x;
    });
  }

  [[nodiscard]] Rows compute(const op::Activate& activation) const {
    Rows rows = buffers_[activation.in];
    for (Vector& row : rows) {
      for (double& value : row) value = activate(activation.activation, value);
    }
    return rows;
  }

  [[nodiscard]] Rows compute(const op::PatchAttention& attention) const {
    const int patches = static_cast<int>(picture_.patches.size());
    Rows out(patches);
    for (int head = 0; head < attention.heads; ++head) {
      const auto read = [&](const Slice& slice, std::optional<BufferId> rotations) {
        return head_of(slice.buffer, slice.offset + head * attention.head_dim, attention.head_dim, {}, rotations);
      };
      const Rows q = read(attention.q, attention.rotations);
      const Rows k = read(attention.k, attention.rotations);
      const Rows v = read(attention.v, {});
      for_each_row(patches, 2 * patches * attention.head_dim, [&](int row) {
        const Patch& patch = picture_.patches[row];
        extend(out[row], attend(q[row], attention.scale, k, v, attention.windowed ? patch.window_first : 0,
                                attention.windowed ? patch.window_end : patches));
      });
    }
    return out;
  }

  [[nodiscard]] Rows compute(const op::Join& join) const {
    const Rows& in = buffers_[join.in];
    const int width = program_.buffers[join.in].width;
    Rows out(in.size() / join.rows, Vector(program_.buffers[join.out].width));
    for (int row = 0; row < std::ssize(in); ++row) {
      Vector& joined = out[row / join.rows];
      for (int channel = 0; channel < width; ++channel) {
        if (join.as == op::Join::As::kRows) joined[row % join.rows * width + channel] = in[row][channel];
        if (join.as == op::Join::As::kChannels) joined[channel * join.rows + row % join.rows] = in[row][channel];
        if (join.as == op::Join::As::kMean) joined[channel] += in[row][channel] / join.rows;
      }
    }
    return out;
  }

  Rows compute(const op::Emit& emit) {
    for (std::size_t row = 0; row < buffers_[emit.in].size(); ++row) {
      result_.at(picture_.tokens.at(row) * program_.embedding.parts + emit.part) = buffers_[emit.in][row];
    }
    return {};
  }

  const Picture& picture_;
  Rows result_;
};

}  // namespace

Rows run_reference_tower(const Program& tower, const Picture& picture) {
  return TowerInterpreter(tower, picture).run();
}

}  // namespace trelliq::test
