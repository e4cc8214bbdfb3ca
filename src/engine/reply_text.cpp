#include "engine/reply_text.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "core/unicode.hpp"

namespace trelliq {

void ReplyText::decode_whole_characters() {
  std::string_view rest = undecoded_;
  for (const char32_t character : take_characters(rest)) append_utf8(held_, character);
  undecoded_.erase(0, undecoded_.size() - rest.size());
}

std::string ReplyText::append(std::string_view bytes) {
  undecoded_ += bytes;
  decode_whole_characters();

  std::size_t certain = std::string::npos;
  for (const std::string& stop : stop_strings_) {
    if (const std::size_t at = held_.find(stop); at < certain) {
      certain = at;
      stop_ = stop;
    }
  }
  if (certain == std::string::npos) {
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
  if (stopped()) return {};
  if (!std::exchange(undecoded_, {}).empty()) append_utf8(held_, kReplacementCharacter);
  return std::exchange(held_, {});
}

}  // namespace trelliq
