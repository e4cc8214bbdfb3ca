#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace trelliq {

constexpr char32_t kReplacementCharacter = 0xFFFD;

struct Character {
  char32_t code_point;  ///< kReplacementCharacter for bytes that aren't UTF-8.
  std::size_t bytes;
};

/// Nothing if the text is empty, or may be the start of a character.
std::optional<Character> first_character(std::string_view text);

/// Removes the text's whole characters, and returns them.
std::u32string take_characters(std::string_view& text);

/// The same for a letter's upper and lower case. Beyond ASCII it needs the system's C.UTF-8 locale.
char32_t fold_case(char32_t code_point);

}  // namespace trelliq
