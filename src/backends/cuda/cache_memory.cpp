#include "backends/cuda/cache_memory.hpp"

#include <algorithm>
#include <climits>

#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

std::int64_t layer_page_bytes(const CacheLayer& layer, CacheFormat format) {
  return std::int64_t{layer.kv_heads} * format.head_bytes(padded_head_dim(layer.head_dim));
}

std::int64_t page_bytes(const Program& program, CacheFormat format) {
  std::int64_t bytes = 0;
  for (const CacheLayer& layer : program.cache_layers) bytes += layer_page_bytes(layer, format);
  return bytes;
}

CacheMemory::CacheMemory(const Program& program, const PageOptions& options)
    : options_(options),
      page_bytes_(page_bytes(program, options.format)),
      // Pages are copied whole, with the tokens that were never written.
      device_(allocate_zeros(options.pages * page_bytes_)),
      host_(options.host_pages, page_bytes_) {
  for (std::int64_t offset = 0; const CacheLayer& layer : program.cache_layers) {
    const std::int64_t bytes = layer_page_bytes(layer, options.format);
    const bool within_pitch = bytes * options.pages < INT_MAX;
    if (runs_.empty() || runs_.back().layer_bytes != bytes || !within_pitch) runs_.push_back({offset, bytes, 0});
    ++runs_.back().layers;
    offset += bytes;
  }
}

// The host's memory is left alone until half the device's pages have been used.
void CacheMemory::expect_spills(std::span<const int> pages) {
  const int half = ceil_div(options_.pages, 2);
  if (host_.is_committing() || std::ranges::any_of(pages, [&](int page) { return page >= half; })) {
    host_.commit_ahead(half);
  }
}

void CacheMemory::copy(const PageCopy& copy, cudaStream_t stream) {
  struct Strided {
    std::byte* first;
    std::int64_t pitch;
  };
  for (const Run& run : runs_) {
    const auto part_of = [&](int page, bool on_host) {
      if (on_host) return Strided{host_.item(page) + run.offset, run.layer_bytes};
      return Strided{device() + run.offset * options_.pages + page * run.layer_bytes,
                     run.layer_bytes * (run.layers > 1 ? options_.pages : 1)};
    };
    const Strided from = part_of(copy.from, copy.route == PageCopy::Route::kFromHost);
    const Strided to = part_of(copy.to, copy.route == PageCopy::Route::kToHost);
    check(cudaMemcpy2DAsync(to.first, to.pitch, from.first, from.pitch, run.layer_bytes, run.layers, cudaMemcpyDefault,
                            stream),
          "copying a page of the cache");
  }
}

}  // namespace trelliq::cuda
