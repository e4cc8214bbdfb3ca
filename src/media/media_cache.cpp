#include "media/media_cache.hpp"

#include <chrono>

namespace trelliq {
namespace {

/// Each is a mapping of its own, and a process may have only so many.
constexpr std::size_t kMostCachedMedia = 8192;

std::int64_t embedding_bytes(const Media& media) { return static_cast<std::int64_t>(media.embeddings().size_bytes()); }

}  // namespace

std::optional<Media> MediaCache::find(const Media::Id& id) {
  const std::scoped_lock lock(mutex_);
  return use(id);
}

Media MediaCache::find_or_make(const Media::Id& id, const std::function<Media()>& make,
                               const std::function<void()>& while_waiting) {
  std::unique_lock lock(mutex_);
  for (;;) {
    if (const auto cached = use(id)) return *cached;
    const auto [entry, first] = making_.emplace(id, std::make_shared<Making>());
    if (first) break;
    const std::shared_ptr<const Making> other = entry->second;
    while (!ended_.wait_for(lock, std::chrono::milliseconds(50), [&] { return other->ended; })) {
      lock.unlock();
      if (while_waiting) while_waiting();
      lock.lock();
    }
    if (other->result) {
      ++hits_;
      return *other->result;
    }
  }
  lock.unlock();

  std::optional<Media> made;
  try {
    made = make();
  } catch (...) {
    end_making(id, std::nullopt);
    throw;
  }
  end_making(id, made);
  return *made;
}

std::int64_t MediaCache::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

std::int64_t MediaCache::hits() const {
  const std::scoped_lock lock(mutex_);
  return hits_;
}

std::optional<Media> MediaCache::use(const Media::Id& id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return std::nullopt;
  by_age_.splice(by_age_.begin(), by_age_, found->second);
  ++hits_;
  return by_age_.front();
}

void MediaCache::end_making(const Media::Id& id, const std::optional<Media>& result) {
  const std::scoped_lock lock(mutex_);
  *making_.extract(id).mapped() = {true, result};
  ended_.notify_all();
  if (result) keep(*result);
}

void MediaCache::keep(const Media& media) {
  const std::int64_t bytes = embedding_bytes(media);
  if (bytes > max_bytes_) return;
  while (bytes_ + bytes > max_bytes_ || by_age_.size() >= kMostCachedMedia) {
    bytes_ -= embedding_bytes(by_age_.back());
    by_id_.erase(by_age_.back().id());
    by_age_.pop_back();
  }
  by_age_.push_front(media);
  bytes_ += bytes;
  by_id_[media.id()] = by_age_.begin();
}

}  // namespace trelliq
