#include "backends/cuda/host_tier.hpp"

#include <algorithm>

#include "backends/cuda/runtime.hpp"
#include "core/math.hpp"

namespace trelliq::cuda {
namespace {

/// Pinning takes whole pages of the system's, which are at most this large.
constexpr std::int64_t kPinnedAlignment = 65536;

}  // namespace

HostTier::HostTier(int items, std::int64_t item_bytes)
    : items_(items), stride_(round_up(item_bytes, kPinnedAlignment)), memory_(items * stride_) {
  memory_.prefer_huge_pages();
}

HostTier::~HostTier() {
  for (std::byte* pinned : pinned_) cudaHostUnregister(pinned);
}

// An item that the system won't pin still works, more slowly.
std::byte* HostTier::item(int index) {
  for (; prepared_ <= index; ++prepared_) {
    std::byte* next = memory_.data() + prepared_ * stride_;
    if (cudaHostRegister(next, stride_, cudaHostRegisterDefault) == cudaSuccess) pinned_.push_back(next);
    cudaGetLastError();
  }
  return memory_.data() + index * stride_;
}

void HostTier::commit_ahead(int items) {
  if (committed_ == items_ || committed_ > prepared_ + items / 2) return;
  committed_ = std::min(prepared_ + items, items_);
  committer_ = std::jthread([this, begin = prepared_ * stride_, end = committed_ * stride_](
                                const std::stop_token& stop) { memory_.commit(begin, end, stop); });
}

}  // namespace trelliq::cuda
