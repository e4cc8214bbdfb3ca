#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

namespace trelliq {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// Such as "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// Such as "[16, 8, 64]".
std::string format_shape(std::span<const std::int64_t> shape);

/// Text from a file or a user, in quotes, cut short and without control characters, so it is safe in a message.
std::string quote(std::string_view text);

/// The strings with ", " between them.
std::string join(std::span<const std::string> parts);

void append_utf8(std::string& text, char32_t code_point);

}  // namespace trelliq
