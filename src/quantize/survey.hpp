#pragma once

// One pass through the source and back, on a little of the text, measures what errors in each matrix's outputs cost:
// their Fisher information, the mean of g^T g, where g is the gradient of the log-probability of a token that the model
// draws itself. That is the Hessian of the KL divergence.

#include <vector>

#include "checkpoint/tensor_writer.hpp"
#include "quantize/source.hpp"
#include "quantize/text_rows.hpp"

namespace trelliq::quantize {

/// One for each of the layers' matrices, by its name: F32, as shape_output_errors() takes it. Routed experts, which are
/// many and see few tokens, have only the diagonal.
std::vector<Tensor> survey_tensors(const Source& source);

/// About the most of the host's memory that it holds, for a text of this size.
std::int64_t survey_bytes(const Source& source, std::int64_t tokens);

/// Writes those tensors. With `distortion`, it returns a Claim::cost for each matrix of the program, at about that
/// rate.
std::vector<double> survey(Workshop& shop, const Source& source, const Text& text, const TensorWriter& writer,
                           std::optional<float> distortion);

}  // namespace trelliq::quantize
