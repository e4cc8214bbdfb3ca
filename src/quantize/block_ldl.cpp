#include "quantize/block_ldl.hpp"

#include <array>
#include <utility>

#include "quantize/rows.hpp"

namespace trelliq::quantize {
namespace {

using exl3::kTile;

/// Writes the inverse of a tile's Cholesky factor, if it has one.
bool invert_root(ConstGridView tile, GridView inverse) {
  std::array<std::array<double, kTile>, kTile> root{};
  for (int i = 0; i < kTile; ++i) {
    for (int j = 0; j <= i; ++j) {
      double rest = tile[i][j];
      for (int k = 0; k < j; ++k) rest -= root[i][k] * root[j][k];
      if (i == j && (rest <= 0 || !std::isfinite(rest))) return false;
      root[i][j] = i == j ? std::sqrt(rest) : rest / root[j][j];
    }
    for (int j = 0; j <= i; ++j) {
      double rest = i == j ? 1 : 0;
      for (int k = j; k < i; ++k) rest -= root[i][k] * inverse[k][j];
      inverse[i][j] = static_cast<float>(rest / root[i][i]);
    }
  }
  return true;
}

void multiply_in_place(const Workshop& shop, GridView strip, const Operand& tile) {
  const Grid product = shop.product(strip, tile);
  for (int row = 0; row < strip.rows; ++row) std::ranges::copy(product[row], strip[row].begin());
}

}  // namespace

Handover Handover::forward(int tiles_done, int channels) {
  const int run = (tiles_done & -tiles_done) * kTile;
  const int at = tiles_done * kTile;
  return {{at - run, run}, {at, std::min(run, channels - at)}};
}

Handover Handover::backward(int tiles_done, int channels) {
  const auto [done, next] = forward(tiles_done, channels);
  return {{channels - done.end(), done.count}, {channels - next.end(), next.count}};
}

std::optional<BlockLdl> BlockLdl::of(const Workshop& shop, Grid symmetric) {
  const int channels = symmetric.rows();
  BlockLdl ldl;
  ldl.lower_ = std::move(symmetric);
  ldl.inverse_roots_ = Grid(channels, kTile);
  const GridView all = ldl.lower_;
  const auto below = [&](Range tile) { return all.block({tile.end(), channels - tile.end()}, tile); };
  // First Cholesky's factor.
  for (Range tile = {0, kTile}; tile.first < channels; tile.first += kTile) {
    const GridView inverse = ldl.inverse_roots_.view().with_rows(tile);
    if (!invert_root(all.block(tile, tile), inverse)) return std::nullopt;
    for (int i = tile.first; i < tile.end(); ++i) ldl.trace_ += all[i][i];
    if (tile.end() == channels) break;
    multiply_in_place(shop, below(tile), turned(inverse));
    const auto [done, next] = Handover::forward(tile.end() / kTile, channels);
    const Range rest = {next.first, channels - next.first};
    shop.multiply({all.block(rest, next), all.block(rest, done), turned(all.block(next, done)), -1, true});
  }
  for (Range tile = {0, kTile}; tile.end() < channels; tile.first += kTile) {
    multiply_in_place(shop, below(tile), ldl.inverse_roots_.view().with_rows(tile));
  }
  return ldl;
}

void BlockLdl::divide_by_lower(const Workshop& shop, GridView rows) const {
  for (int tiles = 1; tiles < rows.columns / kTile; ++tiles) {
    const auto [done, next] = Handover::backward(tiles, rows.columns);
    shop.multiply({rows.with_columns(next), rows.with_columns(done), lower().block(done, next), -1});
  }
}

double BlockLdl::spread(const Workshop& shop) const {
  Grid noise(kTile, lower_.columns());
  for (std::uint64_t index = 0; float& value : noise.values()) value = mix_bits(index++) % 2 == 0 ? 1 : -1;
  divide_by_lower(shop, noise);
  return dot(noise.values(), noise.values()) / static_cast<double>(noise.values().size());
}

double BlockLdl::solve(const Workshop& shop, GridView rows) const {
  for (int tiles = 1; tiles < rows.columns / kTile; ++tiles) {
    const auto [done, next] = Handover::forward(tiles, rows.columns);
    shop.multiply({rows.with_columns(next), rows.with_columns(done), turned(lower().block(next, done)), -1});
  }
  double products = 0;
  for (Range tile = {0, kTile}; tile.first < rows.columns; tile.first += kTile) {
    const GridView strip = rows.with_columns(tile);
    const ConstGridView inverse = inverse_roots_.view().with_rows(tile);
    multiply_in_place(shop, strip, turned(inverse));
    for (int row = 0; row < rows.rows; ++row) products += dot(strip[row], strip[row]);
    multiply_in_place(shop, strip, inverse);
  }
  divide_by_lower(shop, rows);
  return products;
}

}  // namespace trelliq::quantize
