#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trelliq/request.hpp"

namespace trelliq {

/// The bytes that each token adds to a reply: the decoding half of a tokenizer.
struct Vocabulary {
  std::vector<std::string> pieces;  ///< Empty for special tokens. A piece may hold part of a UTF-8 character.
  std::map<std::string, TokenId> special_tokens;
  std::optional<TokenId> eos;  ///< The token that tokenizer_config.json names.

  /// From tokenizer.json, without ids of `limit` and above. It has no pieces if there is no such file.
  static Vocabulary read(const std::filesystem::path& folder, int limit);

  [[nodiscard]] std::string_view piece(TokenId token) const {
    return token < std::ssize(pieces) ? std::string_view(pieces[token]) : std::string_view();
  }
};

}  // namespace trelliq
