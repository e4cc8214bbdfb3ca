#pragma once

#include <array>
#include <random>
#include <string>
#include <string_view>

namespace trelliq::test {

/// Damages JSON text in one to three places: bytes changed, dropped or cut off, or a value swapped for a hostile one.
/// Most results are still valid JSON, so they reach the checks behind the parser.
inline std::string mutate(std::string text, std::mt19937& random) {
  constexpr std::array<std::string_view, 24> kValues = {"0",
                                                        "-1",
                                                        "1",
                                                        "3",
                                                        "0.5",
                                                        "1e-320",
                                                        "1e308",
                                                        "-1e308",
                                                        "1e999",
                                                        "2147483647",
                                                        "2147483648",
                                                        "72057594037927936",
                                                        "18446744073709551615",
                                                        "null",
                                                        "true",
                                                        "NaN",
                                                        "-Infinity",
                                                        "\"\"",
                                                        "\"\\u001b\\u0000\"",
                                                        "[]",
                                                        "{}",
                                                        "[[1]]",
                                                        "[4294967296, 4294967296, 0]",
                                                        "\"yarn\""};
  for (auto edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const std::size_t at = random() % text.size();
    const auto kind = random() % 16;
    if (kind == 0) {
      text[at] = static_cast<char>(random());
    } else if (kind == 1) {
      text.erase(at, 1 + random() % 8);
    } else if (kind == 2) {
      text.resize(at);
    } else if (const std::size_t start = text.find_first_of(":[", at); start != std::string::npos) {
      const std::size_t end = text.find_first_of(",]}[{", start + 1);
      if (end == std::string::npos || text[end] == '[' || text[end] == '{') continue;
      text.replace(start + 1, end - start - 1, kValues.at(random() % kValues.size()));
    }
  }
  return text;
}

/// Whether an error message is one short line that is safe to print.
inline bool is_tidy(std::string_view message) {
  for (const char c : message) {
    if (static_cast<unsigned char>(c) < 0x20) return false;
  }
  return message.size() < 1500 && message.ends_with('.');
}

}  // namespace trelliq::test
