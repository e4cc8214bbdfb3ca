#pragma once

#include "quantize/source.hpp"
#include "quantize/store.hpp"
#include "quantize/text_rows.hpp"

namespace trelliq::quantize {

/// Quantizes all that has a rate and isn't in the store yet. The text goes through the source and through the result
/// side by side, a segment at a time, so that each matrix is fitted to the inputs that it will really get.
void quantize_model(Workshop& shop, const Source& source, const Text& text, Store& store);

/// The host memory that this takes, roughly and no more.
std::int64_t quantizing_bytes(const Source& source, std::int64_t tokens);

}  // namespace trelliq::quantize
