#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "trelliq/media.hpp"

namespace trelliq {

/// The most recently used media, within a number of bytes. Safe from any thread.
class MediaCache {
 public:
  explicit MediaCache(std::int64_t max_bytes) : max_bytes_(max_bytes) {}

  std::optional<Media> find(const Media::Id& id);
  /// Calls `make` unless it is cached or another thread is making it. In that case this waits for the other's result,
  /// calling `while_waiting`, and takes over if the other fails.
  Media find_or_make(const Media::Id& id, const std::function<Media()>& make,
                     const std::function<void()>& while_waiting);

  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t hits() const;

 private:
  /// Those who wait hold it, so they get even a result that is too large to keep.
  struct Making {
    bool ended = false;
    std::optional<Media> result;
  };

  std::optional<Media> use(const Media::Id& id);
  void end_making(const Media::Id& id, const std::optional<Media>& result);
  void keep(const Media& media);

  const std::int64_t max_bytes_;
  mutable std::mutex mutex_;
  std::condition_variable ended_;
  std::list<Media> by_age_;  // The latest used is first.
  std::map<Media::Id, std::list<Media>::iterator> by_id_;
  std::map<Media::Id, std::shared_ptr<Making>> making_;
  std::int64_t bytes_ = 0;
  std::int64_t hits_ = 0;
};

}  // namespace trelliq
