#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "backends/batch.hpp"

namespace trelliq {

constexpr int kNoPage = -1;

/// Finds computed pages by their content: a tree in which each page is keyed by the page before it and its own tokens.
/// Tokens are compared, not hashed, so no prompt can get another's page.
class PrefixIndex {
 public:
  /// Names a page, or a root. It is never used twice, so the pages after an erased one just can't be reached.
  using Id = std::int64_t;

  struct Key {
    Id parent;
    /// A sequence's last page may be short. It is padded with -1, and so sorts just before those that extend it.
    std::array<TokenId, kPageTokens> tokens;

    Key(Id previous, std::span<const TokenId> from);
    [[nodiscard]] int size() const;
    [[nodiscard]] int common_tokens(const Key& other) const;
    auto operator<=>(const Key&) const = default;
  };

  struct Entry;
  using Node = std::map<Key, Entry>::iterator;

  /// Where a node's tokens are in one pool.
  struct Place {
    int page = kNoPage;
    int host_page = kNoPage;
    int users = 0;
    bool spare = true;                      ///< As in PageTiers.
    std::list<Node>::iterator queued = {};  ///< While it exists and has no users.

    [[nodiscard]] bool exists() const { return page != kNoPage || host_page != kNoPage; }
  };

  /// It lasts as long as its whole page. The window's may go sooner, and come again.
  struct Entry {
    Id id = 0;
    Place whole = {};
    Place window = {};

    Place& place(Pool pool) { return pool == Pool::kWindow ? window : whole; }
  };

  struct Match {
    std::vector<Node> whole;
    Node partial;  ///< The next page, of which only a part matches, if `tokens` goes beyond the whole ones.
    int tokens = 0;
  };

  /// Sequences whose equal tokens would give different keys and values start from different roots. `era` is as
  /// in MediaKeys.
  static Id root(int variant, int era) { return -1 - variant - (Id{era} << 32); }

  /// The longest prefix of `tokens` that is here.
  Match find(Id root, std::span<const TokenId> tokens);
  /// Of the pages that match as far as `match.partial` does, takes one whose window is here, if there is one.
  void prefer_window(Match& match);
  /// The page that begins with all of the key's tokens. If there is none, it adds one that is nowhere.
  Node find_or_add(const Key& key);
  /// A short page that `node` extends, and so makes useless; else `node`.
  Node covered_by(Node node);
  void erase(Node node) { nodes_.erase(node); }

 private:
  std::map<Key, Entry> nodes_;
  Id next_id_ = 0;
};

}  // namespace trelliq
