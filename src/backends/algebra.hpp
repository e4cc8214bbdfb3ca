#pragma once

// The two things that take a quantizer's time. Their operands stay on the host, so all else is written once.

#include <cstdint>
#include <span>

#include "backends/grid.hpp"
#include "core/thread_pool.hpp"

namespace trelliq {

/// A matrix, or its transpose.
struct Operand {
  template <std::convertible_to<ConstGridView> Matrix>
  Operand(const Matrix& matrix) : stored(matrix) {}

  [[nodiscard]] int rows() const { return turned ? stored.columns : stored.rows; }
  [[nodiscard]] int columns() const { return turned ? stored.rows : stored.columns; }
  [[nodiscard]] Operand block(Range down, Range across) const {
    Operand part = *this;
    part.stored = turned ? stored.block(across, down) : stored.block(down, across);
    return part;
  }

  ConstGridView stored;
  bool turned = false;
};

inline Operand turned(Operand operand) {
  operand.turned = !operand.turned;
  return operand;
}

/// out += scale * a @ b. `out` overlaps neither.
struct DenseProduct {
  GridView out;
  Operand a;
  Operand b;
  float scale = 1;
  bool lower = false;  ///< Whether what lies above out's diagonal may be left with any values.
};

/// For one thread at a time. Its results don't depend on the number of its own threads.
class Algebra {
 public:
  explicit Algebra(int threads) : pool_(threads) {}
  virtual ~Algebra() = default;

  /// Throws if the shapes disagree.
  void multiply(const DenseProduct& product);
  /// For each ring of 256 targets, the mul1 states whose weights are nearest in squares: a tail-biting Viterbi search.
  /// Whatever the targets, the states make a ring.
  void search(int half_bits, std::span<const float> targets, std::span<std::uint16_t> states);

  /// For the host's loops between those.
  [[nodiscard]] ThreadPool& pool() { return pool_; }

 private:
  virtual void run(const DenseProduct& product) = 0;
  virtual void run_search(int half_bits, std::span<const float> targets, std::span<std::uint16_t> states) = 0;

  ThreadPool pool_;
};

}  // namespace trelliq
