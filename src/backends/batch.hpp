#pragma once

#include <cstdint>
#include <vector>

#include "trelliq/request.hpp"

namespace trelliq {

constexpr int kPageTokens = 64;
/// The most outputs in a step, and so the most requests that run at once.
constexpr int kMaxOutputs = 128;
/// In place of a row's token: the one last drawn for its slot. That stays on the device, so the next step can be queued
/// before the host has seen it.
constexpr TokenId kLastDrawn = -1;

/// One token of a step. A sequence's rows are adjacent and in order.
struct Row {
  TokenId token = 0;
  /// Its sequence's own number while that runs, below kMaxOutputs: what state kept between steps is indexed by.
  int slot = 0;
  int index = 0;     ///< Its place in the sequence's cache. Rewinding is just writing an index again.
  int position = 0;  ///< What RoPE rotates it by.
  int length = 0;    ///< The sequence length that RoPE is stretched for.
  int pages = 0;     ///< Where the sequence's page table starts in Batch::pages.
};

/// A request's Sampling with its defaults filled in, as plain data that a device can read.
struct DrawSettings {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
};

/// What to do with one row of the program's result.
struct Output {
  int row = 0;
  bool draws = false;  ///< Whether to draw a token, and keep it for the row's slot.
  DrawSettings sampling = {};
  std::uint64_t noise = 0;  ///< Names the draw's random numbers.
  float* values = nullptr;  ///< If set, host memory that gets the whole row by the time the step is collected.
};

struct Batch {
  std::vector<Row> rows;
  std::vector<int> pages;
  std::vector<Output> outputs;
};

struct Sample {
  TokenId token = 0;
  float logprob = 0;  ///< NaN if the logits weren't finite; the token then means nothing.
};

}  // namespace trelliq
