#include "checkpoint/fp8.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/half.hpp"
#include "core/math.hpp"
#include "core/text.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

float fp8_to_float(DType type, unsigned code) {
  if (type == DType::kFp8E5M2) return half_to_float(static_cast<std::uint16_t>(code << 8));
  if ((code & 0x7F) == 0x7F) return NAN;
  // As a half whose exponent's bias is 8 too large.
  return half_to_float(static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7F) << 7)) * 256;
}

/// One dimension of a matrix, and the scales along it.
struct ScaledSide {
  std::int64_t size;
  std::int64_t scales;
  std::int64_t block;

  ScaledSide(std::int64_t channels, std::int64_t count, std::int64_t announced_block)
      : size(channels), scales(count), block(announced_block) {
    // Only a block that was announced may be cut short by the matrix's end.
    if (ceil_div(size, block) != scales) block = scales > 0 && size % scales == 0 ? size / scales : 0;
  }
};

class Fp8Storage final : public Storage {
 public:
  Fp8Storage(Tensor codes, Tensor scales, ScaledSide down, ScaledSide across)
      : codes_(std::move(codes)), scales_(std::move(scales)), down_(down), across_(across) {}

  void read(std::int64_t offset, std::int64_t bytes, void* to) const override {
    if (bytes == 0) return;
    std::array<float, 256> values{};
    for (unsigned code = 0; code < values.size(); ++code) values.at(code) = fp8_to_float(codes_.dtype, code);
    const std::int64_t first = offset / 2;
    std::vector<std::uint8_t> codes(bytes / 2);
    codes_.read(first, std::ssize(codes), codes.data());
    const std::int64_t first_scales = scale_row(first / across_.size);
    const std::int64_t last_scales = scale_row((first + std::ssize(codes) - 1) / across_.size);
    const std::vector<float> scales = slice_rows(scales_, first_scales, last_scales + 1 - first_scales).floats();

    auto* out = static_cast<std::uint16_t*>(to);
    for (std::int64_t done = 0; done < std::ssize(codes);) {
      const std::int64_t row = (first + done) / across_.size;
      const std::int64_t column = (first + done) % across_.size;
      const float scale = scales[(scale_row(row) - first_scales) * across_.scales + column / across_.block];
      const std::int64_t alike = std::min(across_.block - column % across_.block, across_.size - column);
      for (const std::int64_t end = std::min(done + alike, std::ssize(codes)); done < end; ++done) {
        out[done] = float_to_bfloat(values[codes[done]] * scale);
      }
    }
  }

  [[nodiscard]] std::string label() const override { return codes_.storage->label(); }

 private:
  [[nodiscard]] std::int64_t scale_row(std::int64_t row) const {
    return row / down_.size * down_.scales + row % down_.size / down_.block;
  }

  Tensor codes_;
  Tensor scales_;  // A row for each block of rows, of each matrix in a stack.
  ScaledSide down_;
  ScaledSide across_;
};

Tensor expanded(const Tensor& codes, Tensor scales, const std::vector<int>& block) {
  const auto fail = [&] {
    throw CheckpointError(concat(scales.label(), " has shape ", format_shape(scales.shape),
                                 " or a type that doesn't suit FP8 weights of shape ", format_shape(codes.shape),
                                 ". Use an unquantized version of the model."));
  };
  const std::size_t rank = codes.shape.size();
  Shape shape = scales.shape;
  if (rank < 2 || codes.elements() == 0 || shape.size() > rank || !is_float(scales.dtype)) fail();
  shape.resize(rank, 1);
  const std::int64_t matrices = codes.elements() / codes.shape[rank - 2] / codes.shape[rank - 1];
  // One scale for all of a stack treats it as one matrix.
  const std::int64_t joined = scales.elements() == 1 ? matrices : 1;
  const ScaledSide down(joined * codes.shape[rank - 2], shape[rank - 2], block[0]);
  const ScaledSide across(codes.shape[rank - 1], shape[rank - 1], block[1]);
  if (down.block == 0 || across.block == 0 || scales.elements() != matrices / joined * down.scales * across.scales) {
    fail();
  }
  scales.shape = shape;
  return {codes.name, DType::kBF16, codes.shape, std::make_shared<Fp8Storage>(codes, scales, down, across)};
}

}  // namespace

bool announces_fp8(const Config& quantization) {
  const auto method = quantization.get<std::string>("quant_method", "");
  const auto says = [&](const char* key, const char* value) { return quantization.get<std::string>(key, "") == value; };
  return method == "fp8" || method == "fbgemm_fp8" || (method == "modelopt" && says("quant_algo", "FP8")) ||
         (method == "compressed-tensors" && says("format", "float-quantized"));
}

void expand_fp8(TensorMap& tensors, const Config& quantization) {
  auto block = quantization.get<std::vector<int>>("weight_block_size", {128, 128});
  if (block.size() != 2 || std::ranges::min(block) < 1) quantization.fail("weight_block_size", "must be two sizes");
  std::vector<std::string> spent;
  for (auto& [name, tensor] : tensors) {
    if (tensor.dtype != DType::kFp8E4M3 && tensor.dtype != DType::kFp8E5M2) continue;
    // Despite its name, an inverse scale multiplies too.
    auto scales = tensors.find(name + "_scale_inv");
    if (scales == tensors.end()) scales = tensors.find(name + "_scale");
    if (scales == tensors.end()) {
      if (tensor.shape.size() < 2 || tensor.elements() == 0) continue;
      if (announces_fp8(quantization)) {
        throw CheckpointError(tensor.label() + " is FP8, but has no scales beside it. Download the model again.");
      }
      const float one = 1;
      tensor = expanded(tensor, make_tensor(name, DType::kF32, {1}, std::as_bytes(std::span(&one, 1))), block);
      continue;
    }
    tensor = expanded(tensor, scales->second, block);
    const std::string module = name.substr(0, name.rfind('.'));
    spent.insert(spent.end(),
                 {scales->first, module + ".input_scale", module + ".activation_scale", name + "_activation_scale"});
  }
  for (const std::string& name : spent) tensors.erase(name);
}

}  // namespace trelliq
