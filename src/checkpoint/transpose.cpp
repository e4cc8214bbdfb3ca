#include "checkpoint/transpose.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

namespace trelliq {
namespace {

class TransposedStorage final : public Storage {
 public:
  explicit TransposedStorage(Tensor original) : original_(std::move(original)) {}

  void read(std::int64_t offset, std::int64_t bytes, void* to) const override {
    const std::scoped_lock lock(mutex_);
    if (data_.empty()) {
      data_ = element_bytes(original_.dtype) == 4 ? turned<std::uint32_t>() : turned<std::uint16_t>();
      unread_ = original_.bytes();
    }
    std::copy_n(data_.begin() + offset, bytes, static_cast<std::byte*>(to));
    unread_ -= bytes;
    if (unread_ <= 0) data_ = std::vector<std::byte>();
  }

  [[nodiscard]] std::string label() const override { return original_.storage->label(); }

 private:
  template <class Element>
  [[nodiscard]] std::vector<std::byte> turned() const {
    constexpr std::int64_t kBand = 32;  // Rows that are walked together, so that whole cache lines are written.
    const std::int64_t rows = original_.shape.at(0);
    const std::int64_t columns = original_.shape.at(1);
    const std::vector<Element> from = original_.values<Element>();
    std::vector<std::byte> to(original_.bytes());
    for (std::int64_t first = 0; first < rows; first += kBand) {
      for (std::int64_t column = 0; column < columns; ++column) {
        for (std::int64_t row = first; row < std::min(first + kBand, rows); ++row) {
          std::memcpy(&to[(column * rows + row) * sizeof(Element)], &from[row * columns + column], sizeof(Element));
        }
      }
    }
    return to;
  }

  Tensor original_;
  mutable std::mutex mutex_;
  mutable std::vector<std::byte> data_;
  mutable std::int64_t unread_ = 0;
};

}  // namespace

Tensor transpose(const Tensor& matrix) {
  return {
      matrix.name, matrix.dtype, {matrix.shape.at(1), matrix.shape.at(0)}, std::make_shared<TransposedStorage>(matrix)};
}

}  // namespace trelliq
