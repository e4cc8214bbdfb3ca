#pragma once

#include "quantize/source.hpp"

namespace trelliq {

/// The bytes of the result's tensors, were the layers' rate `bits`.
std::int64_t converted_bytes(const quantize::Source& source, double bits, const ConvertOptions& options);

/// The highest rate, in hundredths, at which the result runs on the card of `options.fit`. Throws if there is none.
double fitting_bits(const quantize::Source& source, const ConvertOptions& options);

}  // namespace trelliq
