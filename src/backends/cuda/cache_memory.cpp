#include "backends/cuda/cache_memory.hpp"

#include <algorithm>
#include <climits>

#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {
namespace {

/// Pinning takes whole pages of the system's, which are at most this large.
constexpr std::int64_t kPinnedAlignment = 65536;
constexpr const char* kClearing = "clearing the cache";

}  // namespace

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
      host_stride_(round_up(page_bytes(program, options.format), kPinnedAlignment)),
      device_(allocate(options.pages * page_bytes(program, options.format))),
      host_(options.host_pages * host_stride_) {
  // Pages are copied whole, with the tokens that were never written.
  const Stream stream = make_stream();
  check(cudaMemsetAsync(device(), 0, options.pages * page_bytes(program, options.format), stream.get()), kClearing);
  check(cudaStreamSynchronize(stream.get()), kClearing);
  host_.prefer_huge_pages();
  for (std::int64_t offset = 0; const CacheLayer& layer : program.cache_layers) {
    const std::int64_t bytes = layer_page_bytes(layer, options.format);
    const bool within_pitch = bytes * options.pages < INT_MAX;
    if (runs_.empty() || runs_.back().layer_bytes != bytes || !within_pitch) runs_.push_back({offset, bytes, 0});
    ++runs_.back().layers;
    offset += bytes;
  }
}

CacheMemory::~CacheMemory() {
  for (std::byte* page : pinned_) cudaHostUnregister(page);
}

// Pages are pinned as they are first used: doing it all at once would add seconds to every start. One that the system
// won't pin still works, more slowly.
std::byte* CacheMemory::host_page(int page) {
  for (; prepared_pages_ <= page; ++prepared_pages_) {
    std::byte* next = host_.data() + prepared_pages_ * host_stride_;
    if (cudaHostRegister(next, host_stride_, cudaHostRegisterDefault) == cudaSuccess) pinned_.push_back(next);
    cudaGetLastError();
  }
  return host_.data() + page * host_stride_;
}

// Faulting in a fresh page takes longer than computing its tokens. So from the time that half the device's pages have
// been used, another thread keeps ahead of the pinning.
void CacheMemory::expect_spills(std::span<const int> pages) {
  const int half = ceil_div(options_.pages, 2);
  if (committed_pages_ == options_.host_pages || committed_pages_ > prepared_pages_ + half / 2) return;
  if (committed_pages_ == 0 && std::ranges::none_of(pages, [&](int page) { return page >= half; })) return;
  committed_pages_ = std::min(prepared_pages_ + half, options_.host_pages);
  committer_ = std::jthread([this, begin = prepared_pages_ * host_stride_, end = committed_pages_ * host_stride_](
                                const std::stop_token& stop) { host_.commit(begin, end, stop); });
}

void CacheMemory::copy(const PageCopy& copy, cudaStream_t stream) {
  struct Strided {
    std::byte* first;
    std::int64_t pitch;
  };
  for (const Run& run : runs_) {
    const auto part_of = [&](int page, bool on_host) {
      if (on_host) return Strided{host_page(page) + run.offset, run.layer_bytes};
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
