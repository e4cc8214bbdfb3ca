#include "engine/landmarks.hpp"

#include <algorithm>

namespace trelliq {
namespace {

/// A question about a long document, or what a template rewrites, is seldom longer.
constexpr int kPromptTail = 256;

}  // namespace

std::optional<MessageBounds> find_messages(std::span<const TokenId> prompt, std::span<const TokenId> end_tokens) {
  std::vector<int> ends;
  for (int index = 0; index < std::ssize(prompt); ++index) {
    if (std::ranges::count(end_tokens, prompt[index]) > 0) ends.push_back(index + 1);
  }
  if (ends.size() < 2) return std::nullopt;
  return MessageBounds{ends.front(), ends.end()[-2]};
}

std::vector<WindowPages::Landmark> window_landmarks(const Job& job, std::span<const int> forks,
                                                    std::span<const TokenId> end_tokens) {
  const int end = job.prompt_tokens();
  std::vector<WindowPages::Landmark> landmarks = {{std::max(end - kPromptTail, 0), end}};
  const auto add = [&](int index) { landmarks.push_back({index, index}); };
  if (const auto messages = find_messages(job.tokens().first(end), end_tokens)) {
    add(messages->after_first);
    add(messages->before_last);
  }
  add(job.media().end());
  std::ranges::for_each(forks, add);
  return landmarks;
}

}  // namespace trelliq
