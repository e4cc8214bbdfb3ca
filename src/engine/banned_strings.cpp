#include "engine/banned_strings.hpp"

#include <algorithm>

#include "core/unicode.hpp"

namespace trelliq {
namespace {

enum class Match : std::uint8_t { kNone, kSoFar, kWhole };

Match match(std::string_view text, std::u32string_view banned) {
  for (const char32_t wanted : banned) {
    const std::optional<Character> next = first_character(text);
    if (!next) return Match::kSoFar;
    if (fold_case(next->code_point) != wanted) return Match::kNone;
    text.remove_prefix(next->bytes);
  }
  return Match::kWhole;
}

}  // namespace

BannedStrings::BannedStrings(std::span<const std::string> strings) {
  for (std::string_view rest : strings) {
    std::u32string& folded = strings_.emplace_back(take_characters(rest));
    std::ranges::transform(folded, folded.begin(), fold_case);
  }
}

std::size_t BannedStrings::place_of(std::size_t offset) const {
  const auto after = std::ranges::upper_bound(places_, offset, {}, &Place::offset);
  return after == places_.begin() ? 0 : after - places_.begin() - 1;
}

void BannedStrings::add_settled() {
  settled_ += static_cast<int>(places_.size());
  places_ = {{text_.size(), text_.size()}};
}

std::optional<int> BannedStrings::add(TokenId token, std::string_view bytes) {
  if (strings_.empty()) {
    ++settled_;
    return std::nullopt;
  }
  text_ += bytes;
  places_.back().token = token;
  std::size_t undecided = text_.size();
  for (std::size_t start = places_.back().undecided; start < text_.size();) {
    const std::string_view rest = std::string_view(text_).substr(start);
    for (const std::u32string& banned : strings_) {
      const Match found = match(rest, banned);
      if (found == Match::kSoFar) undecided = std::min(undecided, start);
      if (found != Match::kWhole) continue;
      // Its first character's leading bytes are innocent: other characters share them. It can begin in a settled token
      // only if a rewind has removed what ruled it out.
      places_.resize(place_of(start + first_character(rest).value().bytes - 1) + 1);
      places_.back().blocked.push_back(places_.back().token);
      text_.resize(places_.back().offset);
      return settled_ + static_cast<int>(places_.size()) - 1;
    }
    start += first_character(rest).value_or(Character{0, rest.size()}).bytes;
  }
  places_.push_back({text_.size(), undecided});
  const auto done = static_cast<int>(place_of(undecided));
  places_.erase(places_.begin(), places_.begin() + done);
  settled_ += done;
  return std::nullopt;
}

}  // namespace trelliq
