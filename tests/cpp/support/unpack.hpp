#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/matrix.hpp"

namespace trelliq::test {

/// What the GPU's kernels make of a 128 x 128 trellis, as fp16 [input][output].
#ifdef TRELLIQ_WITH_CUDA
std::vector<std::uint16_t> unpack_on_gpu(const Matrix& matrix);
#else
inline std::vector<std::uint16_t> unpack_on_gpu(const Matrix& /*matrix*/) { return {}; }
#endif

}  // namespace trelliq::test
