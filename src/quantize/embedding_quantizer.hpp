#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/matrix.hpp"
#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// The tensors of checkpoint/embedding_codec.hpp.
struct QuantizedEmbedding {
  std::vector<std::uint16_t> words;
  std::vector<std::uint16_t> signs;
};

/// Each group of each row is rounded by itself, for the least squared error. Adds the table's weights to the meter.
QuantizedEmbedding quantize_embedding(const Workshop& shop, const Matrix& table, int bits);

}  // namespace trelliq::quantize
