#include "backends/cpu/cpu_algebra.hpp"

#include <algorithm>
#include <array>

namespace trelliq::cpu {
namespace {

// A job's block of the result, and the terms that it takes at a time. Its packed operands stay in the L2 cache.
constexpr int kJobRows = 384;
constexpr int kJobColumns = 384;
constexpr int kJobDepth = 192;
constexpr int kPackedFloats = (kJobRows + kJobColumns) * kJobDepth;
constexpr int kMostStripFloats = 12 * 32;
/// Multiply-adds that are done sooner than another thread joins in.
constexpr std::int64_t kSmallProduct = 1 << 20;

/// Writes the columns of `from` as strips [rows][width], padded with zeros.
void pack_strips(const Operand& from, int width, float* to) {
  const int depth = from.rows();
  for (int first = 0; first < from.columns(); first += width, to += depth * width) {
    const int count = std::min(width, from.columns() - first);
    if (count < width) std::fill_n(to, depth * width, 0.0F);
    if (!from.turned) {
      for (int term = 0; term < depth; ++term) std::copy_n(&from.stored[term][first], count, to + term * width);
      continue;
    }
    for (int column = 0; column < count; ++column) {
      const float* values = from.stored[first + column].data();
      for (int term = 0; term < depth; ++term) to[term * width + column] = values[term];
    }
  }
}

void copy_rows(ConstGridView from, GridView to) {
  for (int row = 0; row < from.rows; ++row) std::ranges::copy(from[row], to[row].begin());
}

}  // namespace

CpuAlgebra::CpuAlgebra(const Kernels& kernels, int threads)
    : Algebra(threads), kernels_(kernels), packed_(std::int64_t{threads} * kPackedFloats * sizeof(float)) {
  searches_.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) searches_.emplace_back(kernels);
}

void CpuAlgebra::multiply_block(const DenseProduct& product, Range down, Range across, float* packed) const {
  const int height = kernels_.strip_rows;
  const int width = 2 * kernels_.lanes;
  float* packed_b = packed + kJobRows * kJobDepth;
  for (int first = 0; first < product.a.columns(); first += kJobDepth) {
    const Range terms = {first, std::min(kJobDepth, product.a.columns() - first)};
    pack_strips(turned(product.a.block(down, terms)), height, packed);
    pack_strips(product.b.block(terms, across), width, packed_b);
    for (int column = 0; column < across.count; column += width) {
      for (int row = 0; row < down.count; row += height) {
        if (product.lower && across.first + column >= down.first + row + height) continue;
        const GridView out = product.out.block({down.first + row, std::min(height, down.count - row)},
                                               {across.first + column, std::min(width, across.count - column)});
        StripProduct strips = {packed + row * terms.count,
                               packed_b + column * terms.count,
                               terms.count,
                               product.scale,
                               out.data,
                               out.stride};
        if (out.rows == height && out.columns == width) {
          kernels_.multiply_strips(strips);
          continue;
        }
        std::array<float, kMostStripFloats> whole{};
        const GridView edge = {strips.out = whole.data(), out.rows, out.columns, strips.stride = width};
        copy_rows(out, edge);
        kernels_.multiply_strips(strips);
        copy_rows(edge, out);
      }
    }
  }
}

void CpuAlgebra::run(const DenseProduct& product) {
  const int rows = product.out.rows;
  const int columns = product.out.columns;
  const bool small = std::int64_t{rows} * columns * product.a.columns() <= kSmallProduct;
  // Smaller blocks if there are too few to keep the threads level. Each sum has the same terms either way.
  int height = kJobRows;
  int width = kJobColumns;
  while (!small && pool().threads() > 1 && std::max(height, width) > kJobRows / 4 &&
         ceil_div(rows, height) * ceil_div(columns, width) < 3 * pool().threads()) {
    (height > width ? height : width) /= 2;
  }
  const int across = ceil_div(columns, width);
  const auto job = [&](int index, int thread) {
    const int row = index / across * height;
    const int column = index % across * width;
    if (product.lower && column >= row + height) return;
    multiply_block(product, {row, std::min(height, rows - row)}, {column, std::min(width, columns - column)},
                   packed_.data<float>() + thread * kPackedFloats);
  };
  const int jobs = ceil_div(rows, height) * across;
  if (!small) return pool().for_each(jobs, job);
  for (int index = 0; index < jobs; ++index) job(index, 0);
}

void CpuAlgebra::run_search(int half_bits, std::span<const float> targets, std::span<std::uint16_t> states) {
  pool().for_each(static_cast<int>(targets.size() / exl3::kRing), [&](std::size_t ring, int thread) {
    searches_[thread].run({.half_bits = half_bits}, &targets[ring * exl3::kRing], &states[ring * exl3::kRing]);
  });
}

}  // namespace trelliq::cpu
