#pragma once

// Dense fp32 matrices on the host, for quantizing.

#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

namespace trelliq {

struct Range {
  int first = 0;
  int count = 0;

  [[nodiscard]] int end() const { return first + count; }
};

template <class Float>
struct GridSpan {
  Float* data = nullptr;
  int rows = 0;
  int columns = 0;
  std::int64_t stride = 0;

  [[nodiscard]] std::span<Float> operator[](int row) const {
    return {data + row * stride, static_cast<std::size_t>(columns)};
  }
  [[nodiscard]] GridSpan with_rows(Range range) const {
    return {data + range.first * stride, range.count, columns, stride};
  }
  [[nodiscard]] GridSpan with_columns(Range range) const { return {data + range.first, rows, range.count, stride}; }
  [[nodiscard]] GridSpan block(Range down, Range across) const { return with_rows(down).with_columns(across); }

  template <std::same_as<const float> Const>
  operator GridSpan<Const>() const {
    return {data, rows, columns, stride};
  }
};

using GridView = GridSpan<float>;
using ConstGridView = GridSpan<const float>;

/// Row-major, and zero at first.
class Grid {
 public:
  Grid() = default;
  Grid(int rows, int columns) : rows_(rows), columns_(columns), values_(std::int64_t{rows} * columns) {}
  explicit Grid(ConstGridView from) : rows_(from.rows), columns_(from.columns) {
    values_.reserve(std::int64_t{rows_} * columns_);
    for (int row = 0; row < rows_; ++row) values_.insert(values_.end(), from[row].begin(), from[row].end());
  }

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] bool empty() const { return values_.empty(); }
  [[nodiscard]] std::span<float> values() { return values_; }
  [[nodiscard]] std::span<const float> values() const { return values_; }
  [[nodiscard]] GridView view() { return {values_.data(), rows_, columns_, columns_}; }
  [[nodiscard]] ConstGridView view() const { return {values_.data(), rows_, columns_, columns_}; }
  [[nodiscard]] std::span<float> operator[](int row) { return view()[row]; }
  [[nodiscard]] std::span<const float> operator[](int row) const { return view()[row]; }
  operator GridView() { return view(); }
  operator ConstGridView() const { return view(); }

 private:
  int rows_ = 0;
  int columns_ = 0;
  std::vector<float> values_;
};

}  // namespace trelliq
