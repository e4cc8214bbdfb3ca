#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "trelliq/request.hpp"

namespace trelliq {

/// Watches a reply for the loop that a LoopRule describes.
class LoopWatch {
 public:
  explicit LoopWatch(LoopRule rule) : rule_(rule) {}

  /// Adds a token, and says whether the reply now ends in a loop.
  bool add(TokenId token) {
    if (rule_.window == 0) return false;
    runs_.resize(std::min<std::size_t>(tokens_.size(), rule_.window / rule_.repeats));
    bool loops = false;
    for (int period = 1; int& run : runs_) {
      run = tokens_[tokens_.size() - period] == token ? run + 1 : 0;
      loops = loops || run + period >= rule_.window;
      ++period;
    }
    tokens_.push_back(token);
    return loops;
  }

 private:
  LoopRule rule_;
  std::vector<TokenId> tokens_;
  std::vector<int> runs_;  // For each period from 1: how many of the newest tokens equal the one that far back.
};

}  // namespace trelliq
