#include "trelliq/cursor.hpp"

#include <algorithm>
#include <utility>

#include "api/engine_state.hpp"
#include "engine/media_layout.hpp"

namespace trelliq {

std::vector<float> Cursor::logits(std::span<const TokenId> tokens, const std::function<void()>& while_waiting,
                                  std::span<const Media> media) {
  return logits_from(static_cast<int>(tokens.size()) - 1, tokens, while_waiting, media);
}

std::vector<float> Cursor::new_logits(std::span<const TokenId> tokens, const std::function<void()>& while_waiting,
                                      std::span<const Media> media) {
  const int shared = common_prefix(tokens, media, tokens_, media_);
  return logits_from(std::min(shared, static_cast<int>(tokens.size()) - 1), tokens, while_waiting, media);
}

std::vector<float> Cursor::logits_from(int first, std::span<const TokenId> tokens,
                                       const std::function<void()>& while_waiting, std::span<const Media> media) {
  auto [values, cached_tokens] = engine_->logits(tokens, first, while_waiting, media);
  tokens_.assign(tokens.begin(), tokens.end());
  media_.assign(media.begin(), media.end());
  cached_tokens_ = cached_tokens;
  return std::move(values);
}

}  // namespace trelliq
