// The operations that only towers have.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/operations.hpp"

namespace trelliq::cpu {
namespace {

/// The keys and values of an operation, each [head][patch][channel] so that a head's are contiguous.
struct PatchHeads {
  const PictureWorkspace& work;
  const op::PatchAttention& attention;

  [[nodiscard]] float* key(int head, int patch) const {
    return work.temporary() + (std::int64_t{head} * work.rows() + patch) * attention.head_dim;
  }
  [[nodiscard]] float* value(int head, int patch) const { return key(attention.heads + head, patch); }

  void copy(const Slice& slice, int head, int patch, float* to) const {
    std::copy_n(work.at(slice.buffer, patch) + slice.offset + head * attention.head_dim, attention.head_dim, to);
  }

  void store(int patch) const {
    for (int head = 0; head < attention.heads; ++head) {
      copy(attention.k, head, patch, key(head, patch));
      rotate_head(work, attention.rotations, patch, key(head, patch));
      copy(attention.v, head, patch, value(head, patch));
    }
  }

  /// For up to kPatchQueries patches that see the same ones.
  void attend(int head, RowRange patches, RowRange seen, float* queries) const {
    const int dim = attention.head_dim;
    const int count = patches.end - patches.begin;
    for (int i = 0; i < count; ++i) {
      copy(attention.q, head, patches.begin + i, queries + i * dim);
      rotate_head(work, attention.rotations, patches.begin + i, queries + i * dim);
    }
    for (float& channel : std::span(queries, count * dim)) channel *= attention.scale;
    work.loaded.kernels.attend_patches(
        {queries, count, key(head, seen.begin), value(head, seen.begin), seen.end - seen.begin, dim});
    for (int i = 0; i < count; ++i) {
      std::copy_n(queries + i * dim, dim, work.at(attention.out, patches.begin + i) + head * dim);
    }
  }
};

}  // namespace

void run(PictureWorkspace& work, const op::Pixels& pixels) {
  const Picture& picture = work.picture();
  const std::int64_t side = pixels.side;
  const std::int64_t line = picture.columns * side * kColors;
  work.for_each(work.rows(), [&](int row, int) {
    const Patch& patch = picture.patches[row];
    float* out = work.at(pixels.out, row);
    for (int color = 0; color < kColors; ++color) {
      for (const std::uint8_t* frame : picture.frames) {
        const std::uint8_t* corner = frame + side * (patch.down * line + patch.across * kColors) + color;
        for (int y = 0; y < side; ++y) {
          for (int x = 0; x < side; ++x)
            *out++ = corner[y * line + x * kColors] * pixels.scale[color] + pixels.shift[color];
        }
      }
    }
    work.zero_padding(pixels.out, row);
  });
}

void run(PictureWorkspace& work, const op::AddPositions& positions) {
  const Picture& picture = work.picture();
  const int width = work.width(positions.out);
  const auto entry = [&](std::int64_t down, int across) {
    return &work.loaded.vectors[positions.table][(down * positions.side + across) * width];
  };
  work.for_each(work.rows(), [&](int row, int) {
    const Between down(picture.patches[row].down, picture.rows, positions.side);
    const Between across(picture.patches[row].across, picture.columns, positions.side);
    float* out = work.at(positions.out, row);
    std::copy_n(work.at(positions.in, row), work.stride(positions.in), out);
    for (const auto& [line, share] : {std::pair(down.low, 1 - down.toward_high), {down.high, down.toward_high}}) {
      const float* left = entry(line, across.low);
      const float* right = entry(line, across.high);
      for (int i = 0; i < width; ++i) out[i] += share * (left[i] + across.toward_high * (right[i] - left[i]));
    }
  });
}

void run(PictureWorkspace& work, const op::LayerNorm& norm) {
  const int width = work.width(norm.out);
  const std::vector<float>& bias = work.loaded.vectors[norm.bias];
  work.for_each(work.rows_of(norm.out), [&](int row, int) {
    const float* in = work.at(norm.in, row);
    float* out = work.at(norm.out, row);
    const double mean = std::accumulate(in, in + width, 0.0) / width;
    for (int i = 0; i < width; ++i) out[i] = static_cast<float>(in[i] - mean);
    rms_norm(out, work.loaded.vectors[norm.norm.weight], norm.norm.eps, out);
    for (int i = 0; i < width; ++i) out[i] += bias[i];
    work.zero_padding(norm.out, row);
  });
}

void run(PictureWorkspace& work, const op::Activate& activate) {
  work.for_each(work.rows_of(activate.out), [&](int row, int) {
    work.loaded.kernels.gate(activate.activation, work.at(activate.in, row), nullptr, work.at(activate.out, row),
                             static_cast<int>(work.stride(activate.out)));
  });
}

std::int64_t temporary_floats(const Program& /*program*/, const op::PatchAttention& attention, int rows) {
  return std::int64_t{2} * rows * attention.heads * attention.head_dim;
}

void run(PictureWorkspace& work, const op::PatchAttention& attention) {
  static_assert(kPatchQueries * kMaxTowerHeadDim <= kProductRows * exl3::kBlock, "Scratch holds the queries.");
  const PatchHeads heads = {work, attention};
  work.for_each(work.rows(), [&](int patch, int) {
    heads.store(patch);
    work.zero_padding(attention.out, patch);
  });
  const int jobs = ceil_div(work.rows(), kPatchQueries);
  work.for_each(jobs * attention.heads, [&](int job, int thread) {
    const int end = std::min((job % jobs + 1) * kPatchQueries, work.rows());
    for (int first = job % jobs * kPatchQueries; first < end;) {
      const Patch& patch = work.picture().patches[first];
      const RowRange seen =
          attention.windowed ? RowRange{patch.window_first, patch.window_end} : RowRange{0, work.rows()};
      heads.attend(job / jobs, {first, std::min(end, seen.end)}, seen, work.scratch(thread));
      first = seen.end;
    }
  });
}

void run(PictureWorkspace& work, const op::Join& join) {
  using As = op::Join::As;
  const int width = work.width(join.in);
  const int row_stride = join.as == As::kRows ? width : join.as == As::kChannels ? 1 : 0;
  const int channel_stride = join.as == As::kChannels ? join.rows : 1;
  const float share = join.as == As::kMean ? 1 / static_cast<float>(join.rows) : 1;
  work.for_each(work.rows_of(join.out), [&](int joined, int) {
    float* out = work.at(join.out, joined);
    std::fill_n(out, work.stride(join.out), 0.0F);
    for (int row = 0; row < join.rows; ++row) {
      const float* in = work.at(join.in, joined * join.rows + row);
      for (int i = 0; i < width; ++i) out[row * row_stride + i * channel_stride] += share * in[i];
    }
  });
}

void run(PictureWorkspace& work, const op::Emit& emit) {
  const EmbeddingShape shape = work.program.embedding;
  work.for_each(work.rows_of(emit.in), [&](int row, int) {
    const std::int64_t token = work.picture().tokens[row];
    std::copy_n(work.at(emit.in, row), shape.width,
                work.embeddings() + token * shape.floats() + emit.part * shape.width);
  });
}

}  // namespace trelliq::cpu
