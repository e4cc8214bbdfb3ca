#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "engine/media_state.hpp"

namespace trelliq {

/// Whether this stands for a token of some media, and so isn't in any vocabulary.
constexpr bool is_media_key(TokenId token) { return token >= kMaxVocabulary; }

/// Gives each image or video a token id of its own, its key. A job has that in place of its placeholders, so whatever
/// compares tokens also tells contents apart, at no cost to text.
///
/// Only the latest contents are remembered. One that comes back later gets a new key, and so just misses the cache.
class MediaKeys {
 public:
  explicit MediaKeys(std::size_t capacity = std::size_t{1} << 16, TokenId last_key = INT32_MAX)
      : capacity_(capacity), last_key_(last_key) {}

  /// One for each.
  std::vector<TokenId> keys_of(std::span<const Media> media);
  /// No key is given out twice in an era. A new one begins when they run out.
  [[nodiscard]] int era() const { return era_; }

 private:
  struct Known {
    Digest digest;
    TokenId key;
  };

  std::size_t capacity_;
  TokenId last_key_;
  TokenId latest_key_ = kMaxVocabulary - 1;
  int era_ = 0;
  std::list<Known> known_;  // Least recently used first.
  std::map<Digest, std::list<Known>::iterator> places_;
};

}  // namespace trelliq
