#include "engine/prefix_index.hpp"

#include <algorithm>

namespace trelliq {

PrefixIndex::Key::Key(Id previous, std::span<const TokenId> from) : parent(previous), tokens() {
  tokens.fill(-1);
  std::copy_n(from.begin(), std::min(from.size(), tokens.size()), tokens.begin());
}

int PrefixIndex::Key::size() const { return static_cast<int>(std::ranges::find(tokens, -1) - tokens.begin()); }

int PrefixIndex::Key::common_tokens(const Key& other) const {
  if (parent != other.parent) return 0;
  return std::min(size(), static_cast<int>(std::ranges::mismatch(tokens, other.tokens).in1 - tokens.begin()));
}

PrefixIndex::Match PrefixIndex::find(Id root, std::span<const TokenId> tokens) {
  Match match;
  for (Id parent = root;; parent = match.whole.back()->second.id) {
    // In sorted order, the key that shares most with this one is next to where it would be.
    const Key key(parent, tokens.subspan(match.tokens));
    const auto after = nodes_.lower_bound(key);
    const int with_after = after == nodes_.end() ? 0 : key.common_tokens(after->first);
    const int with_before = after == nodes_.begin() ? 0 : key.common_tokens(std::prev(after)->first);
    match.tokens += std::max(with_after, with_before);
    if (with_after < kPageTokens) {
      match.partial = with_after >= with_before ? after : std::prev(after);
      return match;
    }
    match.whole.push_back(after);
  }
}

void PrefixIndex::prefer_window(Match& match) {
  // A shared system prompt may be followed by thousands.
  constexpr int kMostTried = 256;
  const int part = match.tokens % kPageTokens;
  if (part == 0 || match.partial->second.window.exists()) return;
  const Key key(match.partial->first.parent, std::span(match.partial->first.tokens).first(part));
  auto node = nodes_.lower_bound(key);
  for (int tried = 0; tried < kMostTried && node != nodes_.end() && key.common_tokens(node->first) == part;
       ++tried, ++node) {
    if (!node->second.window.exists()) continue;
    match.partial = node;
    return;
  }
}

PrefixIndex::Node PrefixIndex::find_or_add(const Key& key) {
  const auto after = nodes_.lower_bound(key);
  if (after != nodes_.end() && key.common_tokens(after->first) == key.size()) return after;
  return nodes_.emplace_hint(after, key, Entry{.id = next_id_++});
}

PrefixIndex::Node PrefixIndex::covered_by(Node node) {
  if (node == nodes_.begin()) return node;
  const Key& before = std::prev(node)->first;
  return before.common_tokens(node->first) == before.size() ? std::prev(node) : node;
}

}  // namespace trelliq
