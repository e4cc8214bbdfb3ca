#pragma once

#include "api/state.hpp"
#include "engine/engine_loop.hpp"
#include "trelliq/engine.hpp"
#include "trelliq/error.hpp"

namespace trelliq {

/// Keeps other engines off a cache.
class CacheClaim {
 public:
  explicit CacheClaim(Cache::State& cache) : cache_(cache) {
    if (cache.in_use.exchange(true)) throw ArgumentError("This cache serves another engine. Make one for each engine.");
  }
  CacheClaim(const CacheClaim&) = delete;
  CacheClaim& operator=(const CacheClaim&) = delete;
  ~CacheClaim() { cache_.in_use = false; }

 private:
  Cache::State& cache_;
};

struct Engine::State {
  struct Logits {
    std::vector<float> values;
    int cached_tokens;
  };

  Generation submit(Request request, GivenDrafts drafts);
  /// A row for each token from `first` on.
  Logits logits(std::span<const TokenId> tokens, int first, std::span<const Media> media,
                const std::function<void()>& while_waiting);

  Model model;
  Cache cache;
  CacheClaim claim;
  EngineLoop loop;
};

}  // namespace trelliq
