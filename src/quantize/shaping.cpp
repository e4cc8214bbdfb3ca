#include "quantize/shaping.hpp"

#include <utility>

#include "quantize/rotation.hpp"
#include "quantize/rows.hpp"
#include "trelliq/error.hpp"

namespace trelliq::quantize {
namespace {

/// Of a channel's own entry, for what a sample of text gets wrong. A share of the mean would let the few massive
/// channels of many models drown the rest.
constexpr float kSamplingDamping = 0.01F;
/// Times the distortion and the median entry. Feedback enlarges the later targets, and so their own errors.
constexpr float kFeedbackDamping = 1;
/// Of the mean entry, which the rotation mixes into every other, for fp32's rounding.
constexpr float kRoundingDamping = 1e-4F;

}  // namespace

BlockLdl shape_errors(const Workshop& shop, ConstGridView hessian, std::span<const float> scales, float distortion) {
  const auto channels = static_cast<int>(scales.size());
  const auto entry = [&](int i) { return i < hessian.rows ? hessian[i][i] : hessian.rows == 0 ? 1.0F : 0; };
  std::vector<float> diagonal;
  for (int i = 0; i < channels; ++i) {
    if (const float scaled = entry(i) * scales[i] * scales[i]; scaled > 0) diagonal.push_back(scaled);
  }
  if (diagonal.empty()) diagonal.push_back(1);
  const auto mean = static_cast<float>(std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / channels);
  float damping = kFeedbackDamping * distortion * median(std::move(diagonal)) + kRoundingDamping * mean;
  for (int attempt = 0; attempt < 6; ++attempt, damping *= 10) {
    Grid scaled(channels, channels);
    shop.for_each(channels, [&](int i) {
      for (int j = 0; i < hessian.rows && j < hessian.columns; ++j)
        scaled[i][j] = hessian[i][j] * scales[i] * scales[j];
      scaled[i][i] = entry(i) * scales[i] * scales[i] * (1 + kSamplingDamping) + damping;
    });
    rotate(shop, scaled);
    if (auto factors = BlockLdl::of(shop, std::move(scaled))) return *std::move(factors);
  }
  throw CheckpointError("The model's activations are too large to calibrate with. Check that the source model runs.");
}

std::vector<BlockLdl> shape_output_errors(const Workshop& shop, ConstGridView hessian, std::span<const float> scales,
                                          float distortion) {
  using exl3::kBlock;
  std::vector<BlockLdl> blocks;
  Grid diagonal(kBlock, kBlock);
  for (Range block = {0, kBlock}; block.first < std::ssize(scales); block.first += kBlock) {
    ConstGridView own = hessian.rows == 0 ? hessian : hessian.with_rows(block);
    if (own.columns == 1) {
      for (int i = 0; i < kBlock; ++i) diagonal[i][i] = own[i][0];
      own = diagonal;
    }
    blocks.push_back(shape_errors(shop, own, scales.subspan(block.first, kBlock), distortion));
  }
  return blocks;
}

}  // namespace trelliq::quantize
