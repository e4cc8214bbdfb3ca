#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "trelliq/model.hpp"
#include "trelliq/progress.hpp"

namespace trelliq {

/// Text to calibrate or evaluate on. Each row is a sequence of its own.
using TokenRows = std::vector<std::vector<TokenId>>;

/// In all the rows of a text.
constexpr int kMaxTextTokens = 1 << 24;

/// Throws ArgumentError unless these are sizes that a text may have.
void check_text_size(int rows, int row_tokens);

struct WritingOptions {
  /// Row i goes on from opening i, round and round. If there are none, each starts from a random token.
  TokenRows openings = {};
  int rows = 128;
  int row_tokens = 512;  ///< The opening included, of which at most half a row is kept.
  std::uint64_t seed = 0;
  DeviceOptions device = {};
  OnProgress progress = {};
};

/// Has a model write text, past its end tokens, at a temperature of 1. Throws OutOfMemoryError at once if it doesn't
/// fit.
TokenRows write_rows(const std::filesystem::path& model, const WritingOptions& options = {});

}  // namespace trelliq
