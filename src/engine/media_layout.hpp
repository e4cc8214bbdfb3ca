#pragma once

#include <span>
#include <string>
#include <vector>

#include "backends/batch.hpp"
#include "engine/media_keys.hpp"

namespace trelliq {

/// What a model takes.
struct MediaRules {
  EmbeddingShape shape = {};               ///< As in Program.
  int longest_span = 0;                    ///< Likewise.
  std::vector<TokenId> placeholders = {};  ///< The model's own. Those of a request's media count as well.
};

/// Where a prompt's media lie in it, and the positions that this gives them and the text around them.
class MediaLayout {
 public:
  /// Tokens that all see each other, and so must be computed in one step.
  struct Span {
    int first = 0;
    int end = 0;

    [[nodiscard]] int rows() const { return end - first; }
  };

  /// For text alone.
  MediaLayout() = default;
  /// Throws ArgumentError unless the media suit the model, and fill the prompt's placeholders exactly.
  MediaLayout(std::span<const TokenId> prompt, const std::string& prompt_name, std::span<const Media> media,
              const MediaRules& rules);

  /// Puts each media's key in the places of its tokens.
  void write_keys(std::span<TokenId> prompt, MediaKeys& keys) const;
  /// The index after the last token of any media; 0 if there is none.
  [[nodiscard]] int end() const { return runs_.empty() ? 0 : runs_.back().end; }
  /// What the prompt had at an index that holds a key.
  [[nodiscard]] TokenId placeholder_at(int index) const { return media_[run_before(index)->item].state().placeholder; }
  /// Of a token of text.
  [[nodiscard]] int position_of(int index) const;
  /// Sets the row's positions from its index. For a token of media it also sets `token`, `ahead` and `embedding`.
  void place(Row& row, std::vector<const float*>& embeddings) const;

  /// The span that has this token, or an empty one at `index`.
  [[nodiscard]] Span span_at(int index) const;
  /// Where the first span from the boundary `index` on begins, or INT_MAX.
  [[nodiscard]] int next_span(int index) const;
  /// The last place up to `index` at which a step may start or end.
  [[nodiscard]] int boundary(int index) const { return span_at(index).first; }

 private:
  /// Adjacent tokens of one media. With positions on a grid, or in a span, they are one or more whole frames.
  struct Run {
    int first;
    int end;
    int item;               // In `media_`.
    int token;              // Its first, among that one's.
    int position = 0;       // Of its first token.
    int next_position = 0;  // Of the text that follows it.
  };

  void find_runs(std::span<const TokenId> prompt, const std::string& prompt_name, const MediaRules& rules);
  /// The last that begins at or before `index`, if any does.
  [[nodiscard]] const Run* run_before(int index) const;

  std::vector<Media> media_;
  std::vector<Run> runs_;
};

/// How many first tokens two prompts share, with the same media in the same places.
int common_prefix(std::span<const TokenId> one, std::span<const Media> its_media, std::span<const TokenId> other,
                  std::span<const Media> other_media);

}  // namespace trelliq
