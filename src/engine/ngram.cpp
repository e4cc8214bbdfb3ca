#include "engine/ngram.hpp"

#include <algorithm>

#include "engine/media_keys.hpp"

namespace trelliq {
namespace {

constexpr int kShortestRun = 2;
/// A longer one says little more, so the search stops there.
constexpr int kLongestRun = 8;

}  // namespace

int guess_from_history(std::span<const TokenId> tokens, std::span<TokenId> guesses) {
  const int size = static_cast<int>(tokens.size());
  int longest = 0;
  int follows = 0;
  for (int next = size - 1; next >= kShortestRun && longest < kLongestRun; --next) {
    if (is_media_key(tokens[next])) continue;
    int run = 0;
    while (run < std::min(next, kLongestRun) && tokens[next - 1 - run] == tokens[size - 1 - run]) ++run;
    if (run > longest) {
      longest = run;
      follows = next;
    }
  }
  if (longest < kShortestRun) return 0;
  const int count = std::min(longest, static_cast<int>(guesses.size()));
  // What reaches the end repeats with that period.
  for (int place = 0; place < count; ++place) {
    const TokenId guess = tokens[follows + place % (size - follows)];
    if (is_media_key(guess)) return place;
    guesses[place] = guess;
  }
  return count;
}

}  // namespace trelliq
