#pragma once

#include <optional>

#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// A sweep over channels, a tile at a time, in which each tile depends on all before it. After each, the last run of
/// tiles whose length is a power of two feeds the next as long. That covers every pair once, in few and large products.
struct Handover {
  Range done;
  Range next;

  static Handover forward(int tiles_done, int channels);
  /// For a sweep that starts at the last tile.
  static Handover backward(int tiles_done, int channels);
};

/// H = L D L^T, where D has 16x16 blocks on its diagonal, and L identities there and zeros above.
class BlockLdl {
 public:
  /// Nothing if `symmetric` isn't positive definite in fp32.
  static std::optional<BlockLdl> of(const Workshop& shop, Grid symmetric);

  /// Valid below the diagonal blocks.
  [[nodiscard]] ConstGridView lower() const { return lower_; }
  /// Of D. Rounding with feedback leaves this times the rounding's variance, where plain rounding leaves H's trace.
  [[nodiscard]] double trace() const { return trace_; }
  /// The factor by which feedback raises the variance of the errors; an estimate.
  [[nodiscard]] double spread(const Workshop& shop) const;
  /// rows = rows @ H^-1. Returns the sum of each old value times its new one.
  double solve(const Workshop& shop, GridView rows) const;  // NOLINT(modernize-use-nodiscard)

 private:
  void divide_by_lower(const Workshop& shop, GridView rows) const;

  Grid lower_;
  Grid inverse_roots_;  // [channels][16]: the inverses of the Cholesky factors of D's blocks.
  double trace_ = 0;
};

}  // namespace trelliq::quantize
