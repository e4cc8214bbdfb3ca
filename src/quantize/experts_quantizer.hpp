#pragma once

#include "quantize/expert_rows.hpp"
#include "quantize/store.hpp"

namespace trelliq::quantize {

/// What reaches an op::Experts, for all of the calibration text.
struct ExpertInputs {
  Grid inputs;  ///< In the model as quantized so far, which also does the routing.
  Grid source_inputs;
  std::vector<Users> users;
};

/// Each expert is fitted to the tokens that are routed to it. One that gets few is also fitted to the others'.
/// Adds `gathering_work` to the meter, beside the weights.
void quantize_experts(Workshop& shop, const Program& source, const op::Experts& experts, const ExpertInputs& seen,
                      std::int64_t gathering_work, Store& store);

}  // namespace trelliq::quantize
