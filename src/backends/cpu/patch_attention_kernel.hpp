#pragma once

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/vector_math.hpp"

namespace trelliq::cpu {

/// Softmax attention over a tile of keys at a time, keeping a running maximum. Each lane has a query of its own, so
/// nothing is summed across lanes, and a head of any size needs no padding.
template <class Isa>
class PatchAttentionKernel {
 public:
  static void run(const PatchAttentionJob& job) {
    Panel panels[kPatchQueries / kPanel];
    const int used = (job.query_count + kPanel - 1) / kPanel;
    for (int p = 0; p < used; ++p) panels[p].begin(job, p * kPanel);
    // The panels take turns, so that a tile is read from memory once.
    for (int first = 0; first < job.key_count; first += kTileKeys) {
      for (int p = 0; p < used; ++p) panels[p].attend(job, first);
    }
    for (int p = 0; p < used; ++p) panels[p].finish(job, p * kPanel);
  }

 private:
  using V = VectorMath<Isa>;
  using Floats = typename V::Floats;
  using Pair = Floats[2];  // A number for each query of a panel.
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kPanel = 2 * kLanes;
  static constexpr int kTileKeys = 96;
  static_assert(kTileKeys % Isa::kRowsAtOnce == 0 && kPatchQueries % kPanel == 0);

  struct Factors {
    const float* at;
    int row_stride;
    int term_stride;
  };

  /// sums[row] += the sum over i of factors[row][i] * terms[i], kRows rows at a time and then the rest.
  template <int kRows = Isa::kRowsAtOnce>
  static void accumulate(Pair* sums, int rows, Factors factors, const Pair* terms, int count) {
    for (; rows >= kRows; rows -= kRows, sums += kRows, factors.at += kRows * factors.row_stride) {
      Floats lower[kRows];
      Floats upper[kRows];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        lower[r] = sums[r][0];
        upper[r] = sums[r][1];
      }
      const float* column = factors.at;
      for (int i = 0; i < count; ++i, column += factors.term_stride) {
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) {
          const Floats factor = V::splat(column[r * factors.row_stride]);
          lower[r] = V::fma(factor, terms[i][0], lower[r]);
          upper[r] = V::fma(factor, terms[i][1], upper[r]);
        }
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        sums[r][0] = lower[r];
        sums[r][1] = upper[r];
      }
    }
    if constexpr (kRows > 1) accumulate<kRows / 2>(sums, rows, factors, terms, count);
  }

  struct Panel {
    Pair queries[kMaxTowerHeadDim];
    Pair sums[kMaxTowerHeadDim];
    Pair best;
    Pair total;

    void begin(const PatchAttentionJob& job, int first) {
      for (int half = 0; half < 2; ++half, first += kLanes) {
        best[half] = V::splat(-3e38F);
        total[half] = Floats{};
        for (int channel = 0; channel < job.head_dim; ++channel) {
          queries[channel][half] = sums[channel][half] = Floats{};
          for (int lane = 0; lane < kLanes && first + lane < job.query_count; ++lane) {
            queries[channel][half][lane] = job.queries[(first + lane) * job.head_dim + channel];
          }
        }
      }
    }

    void attend(const PatchAttentionJob& job, int first) {
      const int dim = job.head_dim;
      const int keys = job.key_count - first < kTileKeys ? job.key_count - first : kTileKeys;
      Pair weights[kTileKeys] = {};
      accumulate(weights, keys, {job.keys + first * dim, dim, 1}, queries, dim);
      for (int half = 0; half < 2; ++half) {
        Floats highest = best[half];
        for (int key = 0; key < keys; ++key) highest = V::max(weights[key][half], highest);
        const Floats decay = V::exp(best[half] - highest);
        Floats added = {};
        for (int key = 0; key < keys; ++key) added += weights[key][half] = V::exp(weights[key][half] - highest);
        best[half] = highest;
        total[half] = V::fma(total[half], decay, added);
        for (int channel = 0; channel < dim; ++channel) sums[channel][half] *= decay;
      }
      accumulate(sums, dim, {job.values + first * dim, 1, dim}, weights, keys);
    }

    void finish(const PatchAttentionJob& job, int first) const {
      for (int half = 0; half < 2; ++half, first += kLanes) {
        for (int channel = 0; channel < job.head_dim; ++channel) {
          const Floats mixed = sums[channel][half] / total[half];
          for (int lane = 0; lane < kLanes && first + lane < job.query_count; ++lane) {
            job.queries[(first + lane) * job.head_dim + channel] = mixed[lane];
          }
        }
      }
    }
  };
};

}  // namespace trelliq::cpu
