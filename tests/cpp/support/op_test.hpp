#pragma once

// What the tests of operations share: tolerances, and ways to compare a backend with the reference and with itself.

#include <utility>
#include <vector>

#include "support/devices.hpp"
#include "support/programs.hpp"

namespace trelliq::test {

// A few roundings in fp32.
constexpr double kExact = 2e-6;
// A product may round its input and its weights to fp16, each by at most 2^-11 and on average by a third of that.
constexpr double kOneProduct = 0x1p-10;
// Attention rounds q, k, v and its weights to fp16, and an error in a score grows with the score.
constexpr double kAttention = 3e-3;

/// The relative error that a row may have.
struct Tolerance {
  Tolerance(double always) : decoding(always), prompts(always) {}  // NOLINT(*-explicit-*): most tests have one.
  Tolerance(double when_decoding, double in_prompts) : decoding(when_decoding), prompts(in_prompts) {}

  double decoding;
  double prompts;  ///< Once any sequence has had more than kRewindTokens rows in a step.
};

class OpTest : public OnEveryBackend {
 protected:
  /// The CPU has one path for all sizes, and is slow under sanitizers, so it is spared the largest cases.
  static bool on_cpu() { return GetParam().device == "cpu"; }

  /// Compares with the reference for each kind of step that a backend may treat differently: one row, a few rows of
  /// one or several sequences, many lone rows, and short and long prompts.
  void expect_matches(const Program& program, Tolerance tolerance, int length = 140, CacheFormat cache = {});
  /// The same for a program whose result depends only on the row's own token. Every sequence has other tokens.
  void expect_matches_by_token(const Program& program, double tolerance, int tokens = RandomProgram::kTokens);
  /// Compares with the reference while several sequences decode, take prompts, sit out, write wrong tokens and rewind.
  void expect_matches_in_any_steps(const Program& program, double tolerance, int length);

  /// In steps that the backend calls invariant, whatever the neighbours, the folding, and the wrong tokens rewound.
  void expect_same_bits_in_any_steps(const Program& program, int length);
  /// In steps of one of Footprint::bands.
  void expect_same_bits_within_bands(const Program& program);
  /// After a snapshot is restored to another slot, from every index that it allows.
  void expect_same_bits_from_snapshots(const Program& program);

  static constexpr int kMostSequences = 40;
  /// Sequences, and the rows of each in a step.
  std::vector<std::pair<int, int>> steps_ = {{1, 1}, {1, 4},  {2, 2},   {3, 1}, {6, 1}, {kMostSequences, 1},
                                             {3, 6}, {2, 60}, {1, 1000}};
  /// Of the sequences beside the long one.
  int other_length_ = 7;
  /// For expect_matches().
  Extras extras_;
  Extras other_extras_;
  /// Whether errors are relative to the size of a typical row, in rows that are smaller. Where terms can cancel, the
  /// error stays that of the terms.
  bool terms_cancel_ = false;

 private:
  [[nodiscard]] double least_size(const Rows& expected) const;
};

/// For programs with state: runs of up to kRewindTokens rows too, and neighbours that last until their logs wrap.
class StateTest : public OpTest {
 protected:
  StateTest() {
    steps_.insert(steps_.end(), {{1, 3}, {1, 8}, {5, 8}, {2, 9}});
    if (!on_cpu()) steps_.insert(steps_.end(), {{16, 4}, {9, 17}, {1, 64}, {1, 65}});
    other_length_ = on_cpu() ? 11 : 30;
  }
};

#define TRELLIQ_OP_TESTS(Suite)                                                                        \
  TRELLIQ_ON_EVERY_BACKEND(Suite);                                                                     \
  INSTANTIATE_TEST_SUITE_P(OnASmallGpu, Suite, testing::Values(DeviceOptions{"cuda", "portable", 20}), \
                           testing::PrintToStringParamName())

}  // namespace trelliq::test
