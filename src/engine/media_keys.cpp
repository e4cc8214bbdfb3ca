#include "engine/media_keys.hpp"

namespace trelliq {

std::vector<TokenId> MediaKeys::keys_of(std::span<const Media> media) {
  if (std::ssize(media) > last_key_ - latest_key_) {
    ++era_;
    latest_key_ = kMaxVocabulary - 1;
    known_.clear();
    places_.clear();
  }
  std::vector<TokenId> keys;
  for (const Media& item : media) {
    const auto [place, is_new] = places_.try_emplace(item.state().digest);
    if (is_new) {
      place->second = known_.insert(known_.end(), {place->first, ++latest_key_});
    } else {
      known_.splice(known_.end(), known_, place->second);
    }
    keys.push_back(known_.back().key);
    if (known_.size() > capacity_) {
      places_.erase(known_.front().digest);
      known_.pop_front();
    }
  }
  return keys;
}

}  // namespace trelliq
