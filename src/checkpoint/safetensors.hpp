#pragma once

#include <filesystem>

#include "checkpoint/tensor.hpp"

namespace trelliq {

enum class Contents : std::uint8_t { kWhole, kBeingWritten };

/// The tensors of one file. Each is checked to lie inside it, apart from the others, with as many bytes as its
/// shape needs.
TensorMap read_safetensors(const std::filesystem::path& path, Contents contents = Contents::kWhole);

}  // namespace trelliq
