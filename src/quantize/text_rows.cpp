#include "quantize/text_rows.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {

Text::Text(const TokenRows& sequences) {
  for (const auto& sequence : sequences) add(sequence);
}

void Text::add(std::span<const TokenId> row) {
  if (size() + std::ssize(row) > kMaxTextTokens) {
    throw ArgumentError(concat("The text has over ", kMaxTextTokens, " tokens. Give less."));
  }
  rows.push_back({size(), static_cast<int>(row.size())});
  tokens.insert(tokens.end(), row.begin(), row.end());
}

int Text::longest_row() const { return std::ranges::max(rows, {}, &Range::count).count; }

void Text::check(const char* what, const ModelSpec& model) const {
  if (rows.empty()) throw ArgumentError(concat(what, " is empty. Give some text."));
  for (const Range row : rows) {
    if (row.count > 0 && row.count <= model.max_context) continue;
    throw ArgumentError(concat(what, " has a row of ", row.count, " tokens. Give rows of 1 to ", model.max_context,
                               ", the model's context."));
  }
  if (const auto [least, most] = std::ranges::minmax(tokens); least < 0 || most >= model.vocab_size) {
    throw ArgumentError(concat(what, " has the token id ", least < 0 ? least : most, ", but the model's are 0 to ",
                               model.vocab_size - 1, ". Use this model's tokenizer."));
  }
}

std::vector<Passage> passages_of(const Text& text, int tokens) {
  std::vector<Passage> passages;
  for (const Range row : text.rows) {
    if (passages.empty() || passages.back().place.count >= tokens) passages.push_back({{}, {row.first, 0}});
    passages.back().text.add(text.of(row));
    passages.back().place.count += row.count;
  }
  return passages;
}

}  // namespace trelliq::quantize
