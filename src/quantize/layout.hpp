#pragma once

// The tensors of the result, with the names, types and padding that ExLlamaV3 gives them.

#include <optional>
#include <vector>

#include "checkpoint/tensor_writer.hpp"
#include "quantize/allocation.hpp"

namespace trelliq::quantize {

struct Planned {
  Tensor tensor;                    ///< Without storage.
  std::optional<Tensor> from = {};  ///< What it is a copy of, unless quantizing makes it.
};

/// In the order of their names.
std::vector<Planned> plan_tensors(const Source& source, const Rates& rates);

/// Makes model.safetensors, or its shards, at their full size.
void declare_shards(const std::filesystem::path& folder, std::span<const Planned> planned, std::int64_t shard_bytes);

void copy_plain_tensors(const Workshop& shop, std::span<const Planned> planned, const TensorWriter& writer);

}  // namespace trelliq::quantize
