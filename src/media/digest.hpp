#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace trelliq {

/// SipHash-2-4 with 128 bits of output. Only the bytes count, not how they were divided among calls, so give the size
/// of anything whose size varies.
class Hasher {
 public:
  using Words = std::array<std::uint64_t, 2>;  ///< As Digest.

  /// With the key that this process drew at random.
  Hasher();
  explicit Hasher(const Words& key);

  Hasher& add_bytes(const void* data, std::size_t size);
  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  Hasher& add(T value) {
    return add_bytes(&value, sizeof value);
  }
  /// Of all that was added so far.
  [[nodiscard]] Words digest() const;

 private:
  std::array<std::uint64_t, 4> state_;
  std::uint64_t pending_ = 0;  // The last size_ % 8 bytes.
  std::uint64_t size_ = 0;
};

}  // namespace trelliq
