#pragma once

#include <cstdint>

namespace trelliq {

/// The element types that Trelliq computes with. A file may hold others, in tensors that nothing reads.
enum class DType : std::uint8_t { kF16, kBF16, kF32, kI16, kI32, kOther };

constexpr bool is_float(DType type) { return type == DType::kF16 || type == DType::kBF16 || type == DType::kF32; }

constexpr int element_bytes(DType type) { return type == DType::kF32 || type == DType::kI32 ? 4 : 2; }

}  // namespace trelliq
