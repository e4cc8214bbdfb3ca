#pragma once

#include "quantize/work_folder.hpp"

namespace trelliq::quantize {

/// Writes all of the result but its weights: config.json and quantization_config.json as ExLlamaV3 does, the shards'
/// index, and copies of the source's other files.
void write_metadata(const WorkFolder& folder, const Source& source, const Rates& rates, const Text& text);

}  // namespace trelliq::quantize
