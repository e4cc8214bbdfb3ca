#pragma once

#include <cstdint>
#include <vector>

#include "trelliq/request.hpp"

namespace trelliq {

constexpr int kPageTokens = 64;
/// The most outputs in a step, and so the most requests that run at once.
constexpr int kMaxOutputs = 128;
constexpr int kNoSlot = -1;

/// One token of a step. A sequence's rows are adjacent and in order.
struct Row {
  TokenId token = 0;
  /// If set, the token is the one last drawn into this slot. It stays on the device, so the next step can be queued
  /// before the host has seen it.
  int slot = kNoSlot;
  int index = 0;     ///< Its place in the sequence's cache. Rewinding is just writing an index again.
  int position = 0;  ///< What RoPE rotates it by.
  int length = 0;    ///< The sequence length that RoPE is stretched for.
  int pages = 0;     ///< Where the sequence's page table starts in Batch::pages.
};

/// What to do with one row of the program's result.
struct Output {
  int row = 0;
  int slot = kNoSlot;  ///< If set, below kMaxOutputs: draw a token, and keep it there.
  Sampling sampling = {};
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
