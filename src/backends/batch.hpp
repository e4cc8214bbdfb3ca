#pragma once

#include <cstdint>
#include <vector>

#include "trelliq/sampling.hpp"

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

/// The device's pages and the host tier's are each numbered from 0.
struct PageCopy {
  enum class Route : std::uint8_t { kOnDevice, kToHost, kFromHost };
  Route route;
  int from;
  int to;
};

struct Batch {
  std::vector<Row> rows = {};
  std::vector<int> pages = {};
  std::vector<int> outputs = {};       ///< The rows whose result is wanted.
  std::vector<PageCopy> copies = {};   ///< Made in order, before the rows are computed.
  std::vector<PageCopy> backups = {};  ///< Of pages that this step leaves alone, so they may overlap it.
};

}  // namespace trelliq
