#pragma once

#include "models/spec.hpp"

namespace trelliq::cpu {

/// A row's use of an expert.
struct ExpertUse {
  int expert;
  float weight;
  int place;  ///< Among the uses sorted by expert.
};

/// Fills in the experts and weights of a row's uses, the best first. NaNs still give distinct experts.
void route(const Routing& routing, const float* logits, ExpertUse* uses);

}  // namespace trelliq::cpu
