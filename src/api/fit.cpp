#include "api/fit.hpp"

#include <cmath>

#include "api/model_info.hpp"
#include "core/text.hpp"
#include "quantize/layout.hpp"
#include "trelliq/error.hpp"

namespace trelliq {
namespace {

/// For the driver, the engine's working memory, and what a card lacks of its nominal size.
constexpr std::int64_t kCardReserve = 1536 * kMiB;
/// Layers with a window hold this many tokens more, for a step.
constexpr int kLongestStep = 2048;

double layer_bytes_a_bit(const quantize::Source& source) {
  double weights = 0;
  for (const Matrix* matrix : matrices_of(source.program, source.layers())) {
    weights += static_cast<double>(quantize::padded_weights(*matrix));
  }
  return weights / 8;
}

}  // namespace

std::int64_t converted_bytes(const quantize::Source& source, double bits, const ConvertOptions& options) {
  std::int64_t at_one_bit = 0;
  for (const quantize::Planned& each : plan_tensors(source, choose_rates(source, 1, options, {})))
    at_one_bit += each.tensor.bytes();
  return at_one_bit + static_cast<std::int64_t>((bits - 1) * layer_bytes_a_bit(source));
}

double fitting_bits(const quantize::Source& source, const ConvertOptions& options) {
  const Fit& fit = options.fit.value();
  const Program& program = source.mtp_segments.empty() ? source.program : source.with_mtp;
  const ModelInfo info = describe(source.checkpoint, source.spec, program, CacheFormat::parse(fit.cache_type));
  const std::int64_t context = std::min(fit.context, info.max_context);
  const std::int64_t cache = context * info.cache_bytes_per_token + info.state_bytes +
                             std::min<std::int64_t>(context, info.window + kLongestStep) * info.window_bytes_per_token;
  // An embedding is loaded in 16 bits, however it is stored.
  ConvertOptions loaded = options;
  loaded.embedding_bits = 16;
  const std::int64_t least = converted_bytes(source, kLeastBits, loaded);
  const std::int64_t spare = fit.bytes - kCardReserve - cache - least;
  if (spare < 0) {
    throw OutOfMemoryError(concat("The model can't be made to fit in ", format_bytes(fit.bytes), ": at ", kLeastBits,
                                  " bits its weights need ", format_bytes(least), ", a context of ", context,
                                  " tokens ", format_bytes(cache), ", and the driver and the engine ",
                                  format_bytes(kCardReserve),
                                  ". Use a shorter context, a smaller type of cache, or a smaller model."));
  }
  return std::min(kMostBits,
                  kLeastBits + std::floor(100 * static_cast<double>(spare) / layer_bytes_a_bit(source)) / 100);
}

}  // namespace trelliq
