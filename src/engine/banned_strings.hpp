#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "trelliq/sampling.hpp"

namespace trelliq {

/// Watches a reply for banned strings, ignoring case. Its tokens are counted from the reply's start.
class BannedStrings {
 public:
  explicit BannedStrings(std::span<const std::string> strings);

  /// Adds a token. If it completes a banned string, returns the length that the reply has been cut to.
  std::optional<int> add(TokenId token, std::string_view bytes);
  /// Adds a token that is never taken back. No banned string begins in it or before it.
  void add_settled();
  /// The tokens that won't be taken back, since no banned string can begin in them.
  [[nodiscard]] int settled() const { return settled_; }
  /// The tokens that have led to a banned string from here.
  [[nodiscard]] std::span<const TokenId> blocked() const { return places_.back().blocked; }

 private:
  /// The state before a token.
  struct Place {
    std::size_t offset = 0;     // Into the text.
    std::size_t undecided = 0;  // The first offset at which a banned string may yet turn out to begin.
    TokenId token = 0;
    std::vector<TokenId> blocked = {};
  };

  /// The place of the token that has this byte, or the first unsettled one if that is later.
  [[nodiscard]] std::size_t place_of(std::size_t offset) const;

  std::vector<std::u32string> strings_;
  std::string text_;
  std::vector<Place> places_ = {{}};  // From the first unsettled token to the next one.
  int settled_ = 0;
};

}  // namespace trelliq
