#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/operations.hpp"

namespace trelliq::cpu {
namespace {

using Head = std::array<float, kMaxHeadDim>;

/// Copies a head of q or k, normed and rotated.
void position_head(const Workspace& work, std::span<const float> head, const std::optional<NormWeights>& norm,
                   std::optional<BufferId> rotations, int row, float* out) {
  std::ranges::copy(head, out);
  if (norm) rms_norm(out, work.loaded.vectors[norm->weight], norm->eps, out);
  if (!rotations) return;
  const float* rotation = work.at(*rotations, row);
  const int pairs = work.width(*rotations) / 2;
  for (int pair = 0; pair < pairs; ++pair, rotation += 2) {
    const float first = out[pair];
    out[pair] = first * rotation[0] - out[pairs + pair] * rotation[1];
    out[pairs + pair] = first * rotation[1] + out[pairs + pair] * rotation[0];
  }
}

/// In page 0.
std::byte* cached_head(const Pages& pages, CacheId cache, int kv_head, int head_dim) {
  return pages.device + pages.layout.layers[cache] + kv_head * pages.layout.format.head_bytes(padded_dim(head_dim));
}

void append_to_cache(const Workspace& work, const op::CacheKeys& keys, int kv_head, int index) {
  const Row& row = work.row(index);
  const int head_dim = keys.shape.head_dim;
  const std::size_t padded = padded_dim(head_dim);
  Head key{};
  Head value{};
  const std::span<const float> head(work.at(keys.k, index) + kv_head * head_dim, head_dim);
  position_head(work, head, keys.k_norm, keys.rotations, index, key.data());
  std::copy_n(work.at(keys.v, index) + kv_head * head_dim, head_dim, value.data());
  const std::int64_t page = work.batch().pages[row.pages + row.index / kPageTokens] * work.pages.layout.page_bytes;
  store_token(work.pages.layout.format, cached_head(work.pages, keys.cache, kv_head, head_dim) + page,
              row.index % kPageTokens, {key.data(), padded}, {value.data(), padded});
}

void attend_queries(const Workspace& work, const op::Attention& attention, int kv_head, int first_query, int count) {
  const AttentionShape& shape = attention.shape;
  const CacheFormat format = work.pages.layout.format;
  const int padded = padded_dim(shape.head_dim);
  const auto rotate = [&](Head& head) {
    if (format.kind == CacheKind::kIntegers) rotate_groups(std::span(head).first(padded));
  };
  const auto row_of = [&](int i) { return (first_query + i) / shape.group(); };
  const auto channel_of = [&](int i) {
    return (kv_head * shape.group() + (first_query + i) % shape.group()) * shape.head_dim;
  };
  const auto query_of = [&](int i) {
    return std::span<const float>(work.at(attention.q, row_of(i)) + (attention.gated ? 2 : 1) * channel_of(i),
                                  shape.head_dim);
  };
  std::array<Head, kQueriesAtOnce> heads{};  // Each query, and then its result.
  std::array<Query, kQueriesAtOnce> queries{};
  for (int i = 0; i < count; ++i) {
    position_head(work, query_of(i), attention.q_norm, attention.rotations, row_of(i), heads[i].data());
    for (float& value : heads[i]) value *= shape.scale;
    rotate(heads[i]);
    const int index = work.row(row_of(i)).index;
    queries[i] = {heads[i].data(), shape.first_visible(index), index};
  }
  const std::byte* keys = cached_head(work.pages, attention.cache, kv_head, shape.head_dim);
  work.loaded.kernels.attend({.queries = queries.data(),
                              .count = count,
                              .format = format,
                              .keys = keys,
                              .values = keys + format.side_bytes(format.key_bits, padded),
                              .page_bytes = work.pages.layout.page_bytes,
                              .pages = &work.batch().pages[work.row(row_of(0)).pages],
                              .padded_dim = padded});
  for (int i = 0; i < count; ++i) {
    rotate(heads[i]);
    if (attention.gated) {
      const float* gate = query_of(i).data() + shape.head_dim;
      for (int channel = 0; channel < shape.head_dim; ++channel) heads[i][channel] *= logistic(gate[channel]);
    }
    std::copy_n(heads[i].data(), shape.head_dim, work.at(attention.out, row_of(i)) + channel_of(i));
  }
}

}  // namespace

void run(Workspace& work, const op::CacheKeys& keys) {
  work.for_each(keys.shape.kv_heads, [&](int kv_head, int) {
    for (int row = 0; row < work.rows(); ++row) append_to_cache(work, keys, kv_head, row);
  });
}

void run(Workspace& work, const op::Attention& attention) {
  const AttentionShape& shape = attention.shape;
  run(work, op::CacheKeys{attention.k, attention.v, attention.rotations, attention.k_norm, shape, attention.cache});
  for (int row = 0; row < work.rows(); ++row) work.zero_padding(attention.out, row);
  for (const RowRange& sequence : work.sequences()) {
    // A sequence's queries for one head are numbered row by row, and taken a few at a time.
    const int first = sequence.begin * shape.group();
    const int end = sequence.end * shape.group();
    const int jobs = ceil_div(end - first, kQueriesAtOnce);
    work.for_each(jobs * shape.kv_heads, [&](int job, int) {
      const int query = first + job % jobs * kQueriesAtOnce;
      attend_queries(work, attention, job / jobs, query, std::min(kQueriesAtOnce, end - query));
    });
  }
}

}  // namespace trelliq::cpu
