#pragma once

#include <memory>

#include "quantize/segments.hpp"
#include "quantize/text_rows.hpp"
#include "quantize/workshop.hpp"

namespace trelliq::quantize {

/// Computes one buffer of a segment from its input, with the backend's own kernels. It loads only the weights between
/// the two. The input enters as a picture's embedding would.
class Probe {
 public:
  Probe(const Workshop& shop, const Program& program, const Segment& segment, BufferId wanted, int longest_row);
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  ~Probe() = default;

  /// `out` may be `in`.
  void run(const Text& text, ConstGridView in, GridView out);
  Grid run(const Text& text, ConstGridView in);

 private:
  void run_step(const Text& text, Range row, Range step, ConstGridView in, GridView out);

  Meter& meter_;
  Program program_;
  bool reads_tokens_ = false;
  // Each refers to those above it.
  std::unique_ptr<Weights> weights_;
  std::unique_ptr<PageStore> pages_;
  std::unique_ptr<Runner> runner_;
  std::vector<Draw> draws_;
};

/// Replaces a text's activations at a segment's input by those at its output.
void advance(const Workshop& shop, const Program& program, const Segment& segment, const Text& text, Grid& activations);

}  // namespace trelliq::quantize
