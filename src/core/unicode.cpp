#include "core/unicode.hpp"

#include <algorithm>
#include <locale>
#include <stdexcept>

namespace trelliq {
namespace {

/// The bytes of a character that starts so; 0 if none can.
std::size_t character_length(unsigned char lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  return 2 + std::size_t{lead >= 0xE0} + std::size_t{lead >= 0xF0};
}

/// The second byte's narrower ranges rule out overlong forms, surrogates and anything past U+10FFFF.
bool continues(unsigned char lead, std::size_t place, unsigned char byte) {
  if (byte < 0x80 || byte > 0xBF) return false;
  if (place > 1) return true;
  return (lead != 0xE0 || byte >= 0xA0) && (lead != 0xED || byte < 0xA0) && (lead != 0xF0 || byte >= 0x90) &&
         (lead != 0xF4 || byte < 0x90);
}

std::locale unicode_locale() {
  try {
    return std::locale("C.UTF-8");
  } catch (const std::runtime_error&) {
    return std::locale::classic();
  }
}

}  // namespace

std::optional<Character> first_character(std::string_view text) {
  if (text.empty()) return std::nullopt;
  const auto lead = static_cast<unsigned char>(text[0]);
  const std::size_t length = character_length(lead);
  char32_t code_point = length > 1 ? lead & 0x7F >> length : lead;
  std::size_t valid = 1;
  for (; valid < std::min(length, text.size()) && continues(lead, valid, text[valid]); ++valid) {
    code_point = code_point << 6 | (text[valid] & 0x3F);
  }
  if (valid < length && valid == text.size()) return std::nullopt;
  return Character{valid == length ? code_point : kReplacementCharacter, valid};
}

std::u32string take_characters(std::string_view& text) {
  std::u32string characters;
  while (const std::optional<Character> next = first_character(text)) {
    characters += next->code_point;
    text.remove_prefix(next->bytes);
  }
  return characters;
}

char32_t fold_case(char32_t code_point) {
  if (code_point < 0x80) return code_point >= 'A' && code_point <= 'Z' ? code_point - 'A' + 'a' : code_point;
  static const std::locale kLocale = unicode_locale();
  static const auto& kLetters = std::use_facet<std::ctype<wchar_t>>(kLocale);
  // By way of the upper case, so that letters with two lower forms meet.
  return static_cast<char32_t>(kLetters.tolower(kLetters.toupper(static_cast<wchar_t>(code_point))));
}

}  // namespace trelliq
