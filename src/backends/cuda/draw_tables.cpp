#include "backends/cuda/draw_tables.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "backends/batch.hpp"

namespace trelliq::cuda {
namespace {

constexpr std::int64_t kWord = sizeof(std::uint32_t);

}  // namespace

std::int64_t DrawTables::bytes(int vocab_size) {
  return std::int64_t{sizeof(Draw)} * kMaxOutputs + std::int64_t{sizeof(Edit)} * kMaxEditSteps * vocab_size +
         2 * kWord * mask_words(vocab_size);
}

DrawTables::DrawTables(int vocab_size, int drawable)
    : capacity_(bytes(vocab_size)),
      mask_words_(mask_words(drawable)),
      staged_(allocate_pinned(capacity_)),
      memory_(allocate(capacity_)) {}

std::int64_t DrawTables::table_bytes(const Draw& draw) const {
  std::int64_t total = draw.allowed != nullptr ? kWord * mask_words_ : 0;
  for (const DrawStep& step : std::span(draw.steps, draw.step_count)) {
    if (step.edits != nullptr) total += std::int64_t{sizeof(Edit)} * step.count;
    if (step.spared != nullptr) total += kWord * mask_words_;
  }
  return total;
}

std::span<const Draw> DrawTables::send(std::span<const Draw> draws, cudaStream_t stream) {
  std::size_t count = 0;
  for (std::int64_t needed = 0; count < draws.size(); ++count) {
    needed += std::int64_t{sizeof(Draw)} + table_bytes(draws[count]);
    if (needed > capacity_) break;
  }
  if (count == 0) throw std::logic_error("A draw has more edits than its limits allow.");

  auto used = static_cast<std::int64_t>(count * sizeof(Draw));
  const auto move = [&]<class T>(const T*& table, std::int64_t size) {
    if (table == nullptr) return;
    std::memcpy(staged_.get() + used, table, size * sizeof(T));
    table = address_in<T>(memory_.get(), std::exchange(used, used + size * std::int64_t{sizeof(T)}));
  };
  const std::span staged(address_in<Draw>(staged_.get(), 0), count);
  std::ranges::copy(draws.first(count), staged.begin());
  for (Draw& draw : staged) {
    move(draw.allowed, mask_words_);
    for (DrawStep& step : std::span(draw.steps, draw.step_count)) {
      move(step.edits, step.count);
      move(step.spared, mask_words_);
    }
  }
  constexpr const char* kDoing = "sending the draws";
  check(cudaMemcpyAsync(memory_.get(), staged_.get(), used, cudaMemcpyHostToDevice, stream_.get()), kDoing);
  check(cudaEventRecord(sent_.get(), stream_.get()), kDoing);
  check(cudaStreamWaitEvent(stream, sent_.get()), kDoing);
  return {address_in<Draw>(memory_.get(), 0), count};
}

}  // namespace trelliq::cuda
