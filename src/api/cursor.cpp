#include "trelliq/cursor.hpp"

#include <algorithm>
#include <utility>

#include "api/engine_state.hpp"
#include "engine/media_layout.hpp"

namespace trelliq {

std::vector<float> Cursor::logits(std::span<const TokenId> tokens, std::span<const Media> media,
                                  const std::function<void()>& while_waiting) {
  return logits_from(static_cast<int>(tokens.size()) - 1, tokens, media, while_waiting);
}

std::vector<float> Cursor::new_logits(std::span<const TokenId> tokens, std::span<const Media> media,
                                      const std::function<void()>& while_waiting) {
  const int shared = common_prefix(tokens, media, tokens_, media_);
  return logits_from(std::min(shared, static_cast<int>(tokens.size()) - 1), tokens, media, while_waiting);
}

std::vector<float> Cursor::logits_from(int first, std::span<const TokenId> tokens, std::span<const Media> media,
                                       const std::function<void()>& while_waiting) {
  auto [values, cached_tokens] = engine_->logits(tokens, first, media, while_waiting);
  tokens_.assign(tokens.begin(), tokens.end());
  media_.assign(media.begin(), media.end());
  cached_tokens_ = cached_tokens;
  return std::move(values);
}

}  // namespace trelliq
