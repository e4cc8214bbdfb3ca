#include "core/text.hpp"

#include <array>
#include <iomanip>
#include <vector>

namespace trelliq {

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return concat(bytes, " bytes");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return concat(std::fixed, std::setprecision(size < 10 ? 2 : 1), size, " ", kUnits.at(unit));
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape) sizes.push_back(std::to_string(size));
  return concat("[", join(sizes), "]");
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 400;
  std::string quoted = "'";
  for (const char c : text.substr(0, kLongest)) quoted += static_cast<unsigned char>(c) < 0x20 || c == 0x7F ? '?' : c;
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

std::string join(std::span<const std::string> parts) {
  std::string text;
  for (const std::string& part : parts) text.append(&part == parts.data() ? "" : ", ").append(part);
  return text;
}

void append_utf8(std::string& text, char32_t code_point) {
  constexpr std::array<char32_t, 4> kLeads = {0x00, 0xC0, 0xE0, 0xF0};
  const int following = int{code_point >= 0x80} + int{code_point >= 0x800} + int{code_point >= 0x10000};
  text += static_cast<char>(kLeads.at(following) | code_point >> (6 * following));
  for (int i = following - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code_point >> (6 * i) & 0x3F));
}

}  // namespace trelliq
