#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/block_ldl.hpp"

namespace trelliq::quantize {

/// Rounds rotated weights X, [outputs][inputs], to a trellis Q, keeping trace(G (X - Q) H (X - Q)^T) small: each tile's
/// error is made up for in the tiles that are rounded after it. This is QuIP's LDLQ, on both sides as in YAQA.
///
/// `inputs` factors H. G is block diagonal, and `outputs` factors each of its blocks of 128. Returns the tiles' words,
/// [inputs / 16][outputs / 16], and adds each weight to the meter.
std::vector<std::uint32_t> round_with_feedback(const Workshop& shop, Grid weights, const BlockLdl& inputs,
                                               std::span<const BlockLdl> outputs, exl3::Format format);

}  // namespace trelliq::quantize
