#include <cmath>
#include <numbers>

#include "core/text.hpp"
#include "support/op_test.hpp"

namespace trelliq::test {
namespace {

// Each token's decay is a few roundings off, and a state that hardly decays keeps those of a few hundred tokens.
constexpr double kRecurrence = 5e-5;
// For a prompt, tensor cores take q, k, v, the state and the deltas as fp16. Each is off by 2e-4 on average and enters
// about twice, which makes 7e-4 in a typical row; the worst of thousands of rows has a few times that.
// That takes rows of a few hundred channels: in a shorter one, a single unlucky head can be most of the row.
constexpr double kChunkedRecurrence = 3e-3;
// Products before it add as many roundings again, their inputs' and their weights'.
constexpr double kProjectedRecurrence = std::numbers::sqrt2 * kChunkedRecurrence;

std::string name_of(const DeltaShape& shape, bool by_key_head) {
  return concat(shape.value_heads, " heads of ", shape.value_dim, " over ", shape.key_heads, " of ", shape.key_dim,
                ", convolution of ", shape.conv_width, by_key_head ? ", by key head" : ", by kind");
}

/// Its inputs are exact.
op::DeltaNet net_over(RandomProgram& program, const DeltaShape& shape, bool by_key_head, float gate_deviation = 1.5F) {
  const int values = shape.value_heads * shape.value_dim;
  const BufferId ba = program.input(2 * shape.value_heads, gate_deviation);
  if (by_key_head) return sliced_by_key_head(shape, program.input(shape.channels() + values), ba);
  const BufferId qkv = program.input(shape.channels());
  return sliced_by_kind(shape, qkv, program.input(values), ba);
}

Program lone_net(const DeltaShape& shape, bool by_key_head = false) {
  RandomProgram program;
  return program.ending_in(program.random_delta_net(net_over(program, shape, by_key_head)));
}

/// Two of them, each with the products, norm and residual around it.
Program delta_layers(const DeltaShape& shape, int hidden) {
  RandomProgram program;
  BufferId x = program.input(hidden);
  for (const bool by_key_head : {false, true}) {
    const BufferId mixed = program.projected_delta_net(program.normed(x, hidden), hidden, shape, by_key_head);
    x = program.add(x, program.project(mixed, shape.value_heads * shape.value_dim, hidden));
  }
  return program.ending_in(x);
}

class DeltaNets : public StateTest {
 protected:
  DeltaNets() { terms_cancel_ = true; }

  static Tolerance exact_inputs() { return {kRecurrence, on_cpu() ? kRecurrence : kChunkedRecurrence}; }
  static std::vector<DeltaShape> usual_and_odd() {
    if (on_cpu()) return {{2, 4, 16, 24, 4}};
    return {{2, 6, 128, 128, 4}, {8, 16, 16, 24, 4}, {23, 23, 20, 12, 2}};
  }
};

TEST_P(DeltaNets, InTheUsualSizes) {
  if (on_cpu()) steps_ = {{1, 1}, {2, 4}, {1, 1000}};
  for (const int group : {1, 2, 3}) {
    const int key_heads = on_cpu() ? 1 : 3;
    const DeltaShape shape = {key_heads, group * key_heads, 128, 128, 4};
    for (const bool by_key_head : {false, true}) {
      if (on_cpu() && by_key_head != (group == 2)) continue;
      SCOPED_TRACE(name_of(shape, by_key_head));
      expect_matches(lone_net(shape, by_key_head), exact_inputs(), on_cpu() ? 20 : 200);
    }
  }
}

TEST_P(DeltaNets, InOddSizes) {
  std::vector<DeltaShape> shapes = {{3, 6, 16, 24, 2}, {2, 2, 4, 4, 1}, {1, 5, 36, 8, 3}};
  if (!on_cpu()) {
    shapes = {{7, 14, 16, 24, 2}, {50, 50, 4, 4, 1},  {6, 30, 36, 8, 3},
              {2, 4, 128, 64, 4}, {3, 3, 64, 128, 4}, {3, 6, 100, 124, 4}};
  }
  for (const DeltaShape& shape : shapes) {
    for (const bool by_key_head : {false, true}) {
      SCOPED_TRACE(name_of(shape, by_key_head));
      expect_matches(lone_net(shape, by_key_head), exact_inputs(), on_cpu() ? 30 : 140);
    }
  }
}

TEST_P(DeltaNets, WithManyHeads) {
  // Qwen3.5 27B's, and more heads than a GPU has multiprocessors.
  std::vector<DeltaShape> shapes = {{70, 140, 8, 4, 4}};
  if (!on_cpu()) shapes.push_back({16, 48, 128, 128, 4});
  steps_ = {{1, 1}, {2, 2}, {on_cpu() ? 3 : 16, 1}, {3, 6}, {2, 1000}};
  for (const DeltaShape& shape : shapes) {
    SCOPED_TRACE(name_of(shape, false));
    expect_matches(lone_net(shape), exact_inputs(), on_cpu() ? 12 : 80);
  }
}

TEST_P(DeltaNets, WithStrongAndWeakDecay) {
  steps_ = {{1, 1}, {2, 4}, {1, 8}, {2, 60}, {1, 1000}};
  const DeltaShape shape = on_cpu() ? DeltaShape{2, 2, 16, 16, 4} : DeltaShape{2, 4, 128, 128, 4};
  // The first forgets nothing in a long prompt. The others forget all at most tokens, so that the product of a few
  // decays is 0 in fp32, and must not be divided by.
  for (const auto& [a_log, length] : {std::pair(-12.0F, on_cpu() ? 250 : 1100), {3.0F, 140}, {6.0F, 140}}) {
    SCOPED_TRACE(a_log);
    RandomProgram program;
    const BufferId out = program.random_delta_net(net_over(program, shape, false), a_log, a_log);
    expect_matches(program.ending_in(out), exact_inputs(), length);
  }
}

TEST_P(DeltaNets, WithGatesFarFromZero) {
  // Some are beyond what exp() can take in fp32.
  RandomProgram program;
  const BufferId out = program.random_delta_net(net_over(program, {8, 16, 16, 16, 4}, false, 60));
  expect_matches(program.ending_in(out), exact_inputs(), on_cpu() ? 30 : 140);
}

TEST_P(DeltaNets, WithAlikeKeys) {
  // A prompt of one token repeated, where every delta depends fully on those before it.
  const DeltaShape shape = on_cpu() ? DeltaShape{1, 2, 16, 16, 4} : DeltaShape{2, 4, 128, 128, 4};
  RandomProgram program;
  const Program built = program.ending_in(program.random_delta_net(net_over(program, shape, false), -8, -2));
  for (const TokenId token : {0, 1, 2}) {
    const std::vector<TokenId> tokens(128, token);
    const Rows expected = run_reference(built, tokens);
    const std::vector<Results> results = Loaded(backend(), built, {2}).run({tokens}, 128);
    ASSERT_EQ(results.front().size(), tokens.size());
    for (const auto& [index, actual] : results.front()) {
      ASSERT_LT(relative_error(actual, expected[index]), exact_inputs().prompts) << "at token " << index;
    }
  }
}

TEST_P(DeltaNets, WithEachInputInABufferOfItsOwn) {
  RandomProgram program;
  op::DeltaNet net{};
  net.shape = {2, 4, 16, 24, 4};
  net.q = {program.input(200, 2), 120, 20};
  net.k = {program.input(32, 0.01F), 0, 16};
  net.v = {program.input(300), 100, 128};
  net.z = {program.input(100), 4, 48};
  net.a = {program.input(131), 126, 3};
  net.b = {program.input(4), 0, 2};
  expect_matches(program.ending_in(program.random_delta_net(net)), exact_inputs(), 40);
}

TEST_P(DeltaNets, BehindProducts) {
  if (on_cpu()) steps_ = {{1, 1}, {2, 4}, {1, 1000}};
  for (const DeltaShape& shape : usual_and_odd()) {
    for (const bool by_key_head : {false, true}) {
      SCOPED_TRACE(name_of(shape, by_key_head));
      // A GPU cuts the sums of wide inputs into parts.
      const int hidden = on_cpu() || by_key_head ? 200 : 2200;
      RandomProgram program;
      const BufferId in = program.normed(program.input(hidden, 5), hidden);
      expect_matches(program.ending_in(program.projected_delta_net(in, hidden, shape, by_key_head)),
                     kProjectedRecurrence, on_cpu() ? 20 : 140);
    }
  }
}

TEST_P(DeltaNets, InWholeLayers) {
  if (on_cpu()) steps_ = {{1, 1}, {2, 4}, {1, 1000}};
  for (const DeltaShape& shape : usual_and_odd()) {
    SCOPED_TRACE(name_of(shape, false));
    expect_matches(delta_layers(shape, on_cpu() ? 100 : 320), kChunkedRecurrence, on_cpu() ? 20 : 140);
  }
}

TEST_P(DeltaNets, InMixedStepsThatRewind) {
  for (const DeltaShape& shape : usual_and_odd()) {
    SCOPED_TRACE(name_of(shape, false));
    expect_matches_in_any_steps(lone_net(shape), exact_inputs().prompts, 300);
  }
}

TEST_P(DeltaNets, KeepTheirBitsWhateverIsFoldedOrRewound) {
  for (const DeltaShape& shape : usual_and_odd()) {
    SCOPED_TRACE(name_of(shape, false));
    expect_same_bits_in_any_steps(lone_net(shape), 200);
    if (!on_cpu()) expect_same_bits_in_any_steps(delta_layers(shape, 320), 100);
  }
}

TEST_P(DeltaNets, KeepTheirBitsWithinBands) {
  for (const DeltaShape& shape : usual_and_odd()) expect_same_bits_within_bands(lone_net(shape));
}

TEST_P(DeltaNets, ResumeFromSnapshots) {
  for (const DeltaShape& shape : usual_and_odd()) {
    SCOPED_TRACE(name_of(shape, false));
    expect_same_bits_from_snapshots(delta_layers(shape, 100));
  }
}

TEST_P(DeltaNets, NaNsLeftInASlotDontReachItsNextOwner) {
  const DeltaShape shape = usual_and_odd().front();
  const int width = shape.channels() + shape.value_heads * shape.value_dim;
  RandomProgram program;
  std::vector<float> values = program.normal({RandomProgram::kTokens, width}).floats();
  std::fill_n(values.begin(), width, NAN);
  const BufferId in = program.input_of(values);
  const Program built = program.ending_in(program.random_delta_net(sliced_by_key_head(shape, in, in)));
  const std::vector<TokenId> tokens = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  Loaded loaded(backend(), built, {2});
  for (const int rows : {1, 4, 6, 12}) {
    const Results clean = loaded.run({tokens}, rows).front();
    EXPECT_LT(relative_error(clean.at(11), run_reference(built, tokens).back()), exact_inputs().prompts);
    EXPECT_TRUE(std::isnan(loaded.run({std::vector<TokenId>(100, 0)}, rows == 1 ? 1 : 100).front().at(99).front()));
    EXPECT_TRUE(loaded.run({tokens}, rows).front() == clean) << rows << " rows a step";
  }
}

TRELLIQ_OP_TESTS(DeltaNets);

}  // namespace
}  // namespace trelliq::test
