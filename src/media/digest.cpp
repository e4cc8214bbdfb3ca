#include "media/digest.hpp"

#include <bit>
#include <cstring>
#include <random>
#include <utility>

namespace trelliq {
namespace {

static_assert(std::endian::native == std::endian::little);

struct SipState {
  std::uint64_t v0;
  std::uint64_t v1;
  std::uint64_t v2;
  std::uint64_t v3;

  [[gnu::always_inline]] void round() {
    v0 += v1;
    v2 += v3;
    v1 = std::rotl(v1, 13) ^ v0;
    v3 = std::rotl(v3, 16) ^ v2;
    v0 = std::rotl(v0, 32) + v3;
    v2 += v1;
    v1 = std::rotl(v1, 17) ^ v2;
    v3 = std::rotl(v3, 21) ^ v0;
    v2 = std::rotl(v2, 32);
  }

  [[gnu::always_inline]] void absorb(std::uint64_t word) {
    v3 ^= word;
    round();
    round();
    v0 ^= word;
  }

  std::uint64_t squeeze() {
    for (int i = 0; i < 4; ++i) round();
    return v0 ^ v1 ^ v2 ^ v3;
  }
};

const Hasher::Words& process_key() {
  static const Hasher::Words kKey = [] {
    std::random_device device;
    std::uniform_int_distribution<std::uint64_t> word;
    return Hasher::Words{word(device), word(device)};
  }();
  return kKey;
}

}  // namespace

Hasher::Hasher() : Hasher(process_key()) {}

// The constants spell "somepseudorandomlygeneratedbytes". 0xEE and 0xDD set the 128-bit variant apart.
Hasher::Hasher(const Words& key)
    : state_{key[0] ^ 0x736F6D6570736575, key[1] ^ 0x646F72616E646F6D ^ 0xEE, key[0] ^ 0x6C7967656E657261,
             key[1] ^ 0x7465646279746573} {}

Hasher& Hasher::add_bytes(const void* data, std::size_t size) {
  auto state = std::bit_cast<SipState>(state_);
  const auto* at = static_cast<const std::uint8_t*>(data);
  const std::uint8_t* end = at + size;
  for (; at < end && size_ % 8 != 0; ++at) {
    pending_ |= std::uint64_t{*at} << size_++ % 8 * 8;
    if (size_ % 8 == 0) state.absorb(std::exchange(pending_, 0));
  }
  size_ += end - at;
  for (std::uint64_t word = 0; end - at >= 8; at += 8) {
    std::memcpy(&word, at, 8);
    state.absorb(word);
  }
  if (at < end) std::memcpy(&pending_, at, end - at);
  state_ = std::bit_cast<decltype(state_)>(state);
  return *this;
}

Hasher::Words Hasher::digest() const {
  auto state = std::bit_cast<SipState>(state_);
  state.absorb(pending_ | size_ << 56);
  state.v2 ^= 0xEE;
  const std::uint64_t first = state.squeeze();
  state.v1 ^= 0xDD;
  return {first, state.squeeze()};
}

}  // namespace trelliq
