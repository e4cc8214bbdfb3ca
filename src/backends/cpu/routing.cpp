#include "backends/cpu/routing.hpp"

#include <bitset>
#include <cmath>

namespace trelliq::cpu {

void route(const Routing& routing, const float* logits, ExpertUse* uses) {
  std::bitset<kMaxExperts> taken;
  for (int choice = 0; choice < routing.chosen; ++choice) {
    int best = -1;
    for (int expert = 0; expert < routing.experts; ++expert) {
      if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    }
    taken[best] = true;
    uses[choice].expert = best;
  }
  const float highest = logits[uses[0].expert];
  float total = 0;
  for (int expert = 0; expert < routing.experts; ++expert) {
    if (taken[expert] || !routing.renormalize) total += std::exp(logits[expert] - highest);
  }
  for (int choice = 0; choice < routing.chosen; ++choice) {
    uses[choice].weight = std::exp(logits[uses[choice].expert] - highest) / total;
  }
}

}  // namespace trelliq::cpu
