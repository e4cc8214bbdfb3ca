#include "engine/reply_text.hpp"

#include <algorithm>
#include <utility>

namespace trelliq {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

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

}  // namespace

void ReplyText::decode_whole_characters() {
  std::string_view rest = undecoded_;
  while (!rest.empty()) {
    const std::size_t length = character_length(rest[0]);
    std::size_t valid = 1;
    while (valid < std::min(length, rest.size()) && continues(rest[0], valid, rest[valid])) ++valid;
    if (valid < length && valid == rest.size()) break;
    held_ += valid == length ? rest.substr(0, length) : kReplacement;
    rest.remove_prefix(valid);
  }
  undecoded_.erase(0, undecoded_.size() - rest.size());
}

std::string ReplyText::append(std::string_view bytes) {
  undecoded_ += bytes;
  decode_whole_characters();

  std::size_t certain = std::string::npos;
  for (const std::string& stop : stop_strings_) certain = std::min(certain, held_.find(stop));
  stopped_ = certain != std::string::npos;
  if (!stopped_) {
    const auto may_stop_at = [&](std::size_t at) {
      const std::string_view tail = std::string_view(held_).substr(at);
      return std::ranges::any_of(stop_strings_, [&](const std::string& stop) { return stop.starts_with(tail); });
    };
    for (certain = 0; certain < held_.size() && !may_stop_at(certain);) ++certain;
  }
  std::string text = held_.substr(0, certain);
  held_.erase(0, certain);
  return text;
}

std::string ReplyText::flush() {
  if (stopped_) return {};
  if (!std::exchange(undecoded_, {}).empty()) held_ += kReplacement;
  return std::exchange(held_, {});
}

}  // namespace trelliq
