#include <cmath>
#include <utility>

#include "core/text.hpp"
#include "support/op_test.hpp"

namespace trelliq::test {
namespace {

using exl3::Codebook;

class Ops : public OpTest {};

TEST_P(Ops, EmbedReturnsTheTablesRows) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    RandomProgram program;
    const Matrix table = plain_matrix(program.normal({RandomProgram::kTokens, 300}, 1, dtype));
    expect_matches(program.ending_in(program.embed(program.add_matrix(table))), 1e-8);
  }
}

TEST_P(Ops, Add) {
  RandomProgram program;
  const BufferId a = program.input(200);
  expect_matches(program.ending_in(program.add(a, program.input(200))), kExact);
}

TEST_P(Ops, AddWithGains) {
  RandomProgram program;
  const BufferId a = program.input(200);
  expect_matches(program.ending_in(program.add(a, program.input(200), 0.3F, -2)), kExact, 9);
}

TEST_P(Ops, NormsOfEachHead) {
  for (const int heads : {1, 5}) {
    RandomProgram program;
    const BufferId in = program.rms_norm(program.input(220), program.norm_weights(220), heads);
    const VectorId bias = program.add_vector(program.normal({220}));
    expect_matches(program.ending_in(program.layer_norm(in, program.norm_weights(220), bias, heads)), kExact, 9);
  }
}

TEST_P(Ops, LayerNormsOfAWideResidualThatIsReadAgain) {
  constexpr int kWidth = 2100;
  RandomProgram program;
  const auto normed = [&](BufferId in) {
    return program.layer_norm(in, program.norm_weights(kWidth), program.add_vector(program.normal({kWidth})));
  };
  const BufferId residual = program.add(program.input(kWidth), program.input(kWidth));
  const BufferId sum = program.add(residual, normed(residual));
  const BufferId result = program.soft_cap(normed(program.select_rows(sum)), 3);
  expect_matches(std::move(program).finish(result), kExact, 9);
}

TEST_P(Ops, ActivationsWithoutAGate) {
  for (const Activation activation : {Activation::kSquaredRelu, Activation::kGeluErf}) {
    RandomProgram program;
    expect_matches(program.ending_in(program.activate(program.input(200, 3), activation)), kExact, 9);
  }
  RandomProgram program;
  expect_matches(program.ending_in(program.xielu({program.input(200, 3), 0.7F, 1.3F, 0.5F, -0.1F, 0})), kExact, 9);
}

TEST_P(Ops, SoftCap) {
  for (const float deviation : {0.01F, 10.0F, 3000.0F}) {
    RandomProgram program;
    expect_matches(program.ending_in(program.soft_cap(program.input(200, deviation), 30)), kExact, 9);
  }
}

TEST_P(Ops, RmsNorm) {
  for (const int width : {8, 1000, 9000}) {
    RandomProgram program;
    const BufferId in = program.input(width, 0.3F);
    expect_matches(program.ending_in(program.rms_norm(in, program.norm_weights(width))), kExact, 40);
  }
}

TEST_P(Ops, Gate) {
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    for (const float deviation : {1.0F, 300.0F}) {
      RandomProgram program;
      const BufferId gate = program.input(700, deviation);
      expect_matches(program.ending_in(program.gate(gate, program.input(700), activation)), kExact, 40);
    }
  }
}

TEST_P(Ops, Rotations) {
  RopeSpec dynamic = plain_rope(40);
  dynamic.stretch = {50, 3};
  RopeSpec two_tables = plain_rope(128);
  two_tables.stretch.trained_length = 50;
  two_tables.amplitude = 1.2F;
  for (float& frequency : two_tables.long_frequencies) frequency /= 3;
  for (const RopeSpec& rope : {plain_rope(2), dynamic, two_tables}) {
    RandomProgram program;
    // An angle of 140 is rounded by up to 2^-17.
    expect_matches(program.ending_in(program.rotations(rope)), 2e-5);
  }
}

TEST_P(Ops, RotationsOnThreeAxes) {
  for (const int pairs : {3, 32, 70}) {
    RopeSpec rope = plain_rope(pairs);
    for (int pair = 0; pair < pairs; ++pair) rope.axes.push_back(static_cast<RopeAxis>((pair + pair / 7 + 1) % 3));
    RandomProgram program;
    expect_matches(program.ending_in(program.rotations(rope)), 2e-5);
  }
}

TEST_P(Ops, Concat) {
  for (const auto& [first, second] : {std::pair(4, 3), {128, 128}, {200, 333}, {2052, 2048}}) {
    SCOPED_TRACE(concat(first, " and ", second));
    RandomProgram program;
    const BufferId a = program.input(first);
    expect_matches(program.ending_in(program.concat(a, program.input(second))), 1e-8, 20);
  }
}

TEST_P(Ops, ConcatOfTwoNormsIntoAProduct) {
  for (const int width : {200, 256}) {
    RandomProgram program;
    // The halves differ much in size until they are normed.
    const BufferId a = program.normed(program.input(width, 0.3F), width);
    const BufferId both = program.concat(a, program.normed(program.input(width, 30), width));
    expect_matches(program.ending_in(program.project(both, 2 * width, 130)), kOneProduct, 40);
  }
}

TEST_P(Ops, TrellisLinearInEveryFormat) {
  for (const Codebook codebook : {Codebook::kMul1, Codebook::kMcg, Codebook::k3Inst}) {
    for (int half_bits = 2; half_bits <= 16; ++half_bits) {
      if (!exl3::Format{codebook, half_bits}.valid()) continue;
      SCOPED_TRACE(concat("codebook ", static_cast<int>(codebook), " at ", half_bits / 2.0, " bits"));
      RandomProgram program;
      const BufferId in = program.input(200);
      const MatrixId matrix = program.add_matrix(program.trellis(200, 250, {codebook, half_bits}));
      expect_matches(program.ending_in(program.linear(in, matrix)), kOneProduct, on_cpu() ? 40 : 300);
    }
  }
}

TEST_P(Ops, TrellisLinearInAwkwardShapes) {
  // Inputs that leave warps idle or need many parts, and outputs that need several rounds.
  for (const auto& [inputs, outputs] : {std::pair(1400, 130), {2560, 384}, {18000, 128}, {128, 140000}}) {
    SCOPED_TRACE(concat(inputs, " x ", outputs));
    if (outputs > kMaxWidth && on_cpu()) continue;  // Slow, and no different from a narrow one.
    RandomProgram program;
    const BufferId in = program.input(inputs);
    Matrix matrix = program.trellis(inputs, outputs, {Codebook::kMul1, 6});
    matrix.bias = program.normal({outputs});
    expect_matches(program.ending_in(program.linear(in, program.add_matrix(matrix))), kOneProduct, 9);
  }
}

TEST_P(Ops, TrellisLinearOnALongPrompt) {
  steps_ = {{1, 1000}, {1, 300}};
  // A GPU gets more tiles than it has multiprocessors, and then a sum that it cuts into parts.
  for (const auto& [inputs, outputs] : {std::pair(500, on_cpu() ? 200 : 6000), {2000, 130}}) {
    RandomProgram program;
    const BufferId in = program.input(inputs);
    const MatrixId matrix = program.add_matrix(program.trellis(inputs, outputs));
    expect_matches(program.ending_in(program.linear(in, matrix)), kOneProduct, on_cpu() ? 200 : 600);
  }
}

TEST_P(Ops, LinearsOfOneInputInDifferentFormats) {
  RandomProgram program;
  const BufferId in = program.input(384);
  const auto linear = [&](const Matrix& matrix) { return program.linear(in, program.add_matrix(matrix)); };
  const BufferId first = linear(program.trellis(384, 640, {Codebook::kMul1, 6}));
  const BufferId second = linear(program.trellis(384, 640, {Codebook::kMcg, 10}));
  const BufferId third = linear(plain_matrix(program.normal({640, 384})));
  expect_matches_by_token(program.ending_in(program.add(program.add(first, second), third)), kOneProduct);
}

TEST_P(Ops, PlainLinear) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    RandomProgram program;
    const BufferId in = program.input(576);
    Matrix matrix = plain_matrix(program.normal({200, 576}, 0.05F, dtype));
    matrix.bias = program.normal({200}, 1, dtype);
    expect_matches(program.ending_in(program.linear(in, program.add_matrix(matrix))), kOneProduct);
  }
}

TEST_P(Ops, LinearTakesInputsBeyondTheRangeOfFp16) {
  for (const float deviation : {0.0F, 1e-4F, 5e3F}) {
    for (const int kind : {0, 1, 2}) {
      SCOPED_TRACE(concat("deviation ", deviation, ", matrix ", kind));
      RandomProgram program;
      const BufferId gate = program.input(256, deviation + 1e-9F);
      const BufferId squared = program.gate(gate, program.input(256, deviation + 1e-9F), Activation::kSilu);
      const Matrix matrix = kind == 2 ? plain_matrix(program.normal({128, 256}))
                                      : program.trellis(256, 128, {kind == 0 ? Codebook::kMul1 : Codebook::kMcg});
      expect_matches(program.ending_in(program.linear(squared, program.add_matrix(matrix))), kOneProduct, 9);
    }
  }
}

TEST_P(Ops, AttentionInEveryShape) {
  for (const AttentionShape shape :
       {AttentionShape{4, 2, 64}, {4, 1, 128}, {2, 2, 256}, {9, 3, 80}, {11, 1, 4}, {2, 1, 160}}) {
    SCOPED_TRACE(concat(shape.heads, " heads over ", shape.kv_heads, " of ", shape.head_dim));
    RandomProgram program;
    op::Attention attention = program.attention_over(shape);
    attention.rotations = program.rotations(plain_rope(shape.head_dim / 2));
    expect_matches(program.ending_in(program.attention(attention)), kAttention);
  }
}

TEST_P(Ops, AttentionWithNormsAndPartialRotation) {
  RandomProgram program;
  op::Attention attention = program.attention_over({4, 2, 96});
  attention.rotations = program.rotations(plain_rope(12));
  attention.q_norm = program.norm_weights(96);
  attention.k_norm = program.norm_weights(96);
  expect_matches(program.ending_in(program.attention(attention)), kAttention);
}

TEST_P(Ops, AttentionWithAdjacentPairs) {
  RandomProgram program;
  op::Attention attention = program.attention_over({2, 1, 64});
  attention.rotations = program.rotations(plain_rope(12));
  attention.pairing = Pairing::kAdjacent;
  expect_matches(program.ending_in(program.attention(attention)), kAttention, 70);
}

TEST_P(Ops, AttentionWithACapAndSinks) {
  if (!on_cpu()) steps_ = {{1, 4}, {3, 6}, {6, 4}, {1, 1000}};
  for (const auto& [shape, type] : {std::pair(AttentionShape{6, 2, 32, 0, 37}, "f16"),
                                    {{10, 1, 128}, "q8"},
                                    {{2, 1, 256}, "f16"},
                                    {{10, 1, 288}, "f16"}}) {
    SCOPED_TRACE(concat(shape.heads, " heads of ", shape.head_dim));
    RandomProgram program;
    op::Attention attention = program.attention_over(shape);
    attention.cap = 1.5F;
    attention.sinks = program.add_vector(program.normal({shape.heads}, 3));
    expect_matches(program.ending_in(program.attention(attention)), kAttention,
                   on_cpu() ? (shape.head_dim == 32 ? 80 : 9) : 280, CacheFormat::parse(type));
  }
}

TEST_P(Ops, AttentionWithTheWidestHeads) {
  RandomProgram program;
  expect_matches(program.ending_in(program.attention(program.attention_over({2, 1, kMaxHeadDim}))), kAttention, 70);
}

TEST_P(Ops, AttentionWithWideHeadsAndEveryOption) {
  steps_ = {{1, 4}, {6, 4}, {1, 1000}};
  for (const auto& [shape, type] :
       {std::pair(AttentionShape{18, 1, 260}, "f16"), {{4, 2, 320, 0, 270}, "k8v5"}, {{3, 3, 384, 0, 5}, "fp8"}}) {
    SCOPED_TRACE(concat(shape.heads, " heads of ", shape.head_dim, " in ", type));
    RandomProgram program;
    op::Attention attention = program.attention_over(shape, shape.heads == 3);
    attention.growth = {0.3F, 16};
    // A rounding before a small cache could tip a code.
    if (type == std::string_view("f16")) {
      attention.rotations = program.rotations(plain_rope(shape.head_dim / 4));
      attention.q_norm = program.norm_weights(shape.head_dim);
      attention.k_norm = program.norm_weights(shape.head_dim);
    }
    const BufferId out = program.project(program.attention(attention), shape.heads * shape.head_dim, 128, std::nullopt);
    expect_matches(program.ending_in(out), kAttention, on_cpu() ? 9 : 300, CacheFormat::parse(type));
  }
}

TEST_P(Ops, CausalAttentionIgnoresSpans) {
  RandomProgram program;
  op::Attention attention = program.attention_over({2, 1, 32});
  attention.causal = true;
  Program built = program.ending_in(program.attention(attention));
  built.longest_span = 9;
  extras_.spans = {{3, 9}};
  expect_matches(built, kAttention, 20);
}

TEST_P(Ops, GatedAttention) {
  for (const AttentionShape shape : {AttentionShape{6, 1, 256}, {4, 2, 128}, {9, 3, 24}}) {
    SCOPED_TRACE(concat(shape.heads, " heads over ", shape.kv_heads, " of ", shape.head_dim));
    RandomProgram program;
    op::Attention attention = program.attention_over(shape, true);
    attention.rotations = program.rotations(plain_rope(shape.head_dim / 8));
    attention.q_norm = program.norm_weights(shape.head_dim);
    attention.k_norm = program.norm_weights(shape.head_dim);
    expect_matches(program.ending_in(program.attention(attention)), kAttention, on_cpu() ? 70 : 300);
  }
}

TEST_P(Ops, GatedAttentionInSmallCaches) {
  // Integers are stored transformed, and the gate must come after that is undone.
  for (const char* type : {"fp8", "k8v5"}) {
    RandomProgram program;
    const BufferId out = program.attention(program.attention_over({2, 1, 256}, true));
    expect_matches(program.ending_in(out), kAttention, 70, CacheFormat::parse(type));
  }
}

TEST_P(Ops, AttentionInAWindow) {
  for (const int window : {1, 37, 200}) {
    SCOPED_TRACE(window);
    RandomProgram program;
    expect_matches(program.ending_in(program.attention(program.attention_over({2, 1, 64, 0, window}))), kAttention,
                   330);
  }
}

TEST_P(Ops, AttentionOverLongSequences) {
  // With many heads a GPU has few spans for each, and so long ones.
  for (const int heads : {1, 70}) {
    RandomProgram program;
    expect_matches(program.ending_in(program.attention(program.attention_over({heads, heads, 4}))), kAttention, 700);
  }
}

TEST_P(Ops, AttentionInEveryTypeOfCache) {
  const std::array shapes = {AttentionShape{4, 1, 128}, AttentionShape{4, 2, 64}, AttentionShape{2, 1, 160, 0, 50}};
  for (std::size_t next = 0;
       const char* type : {"fp8", "fp8", "fp8", "k8v5", "k2v7", "k3v6", "q4", "k5v8", "k6v2", "k7v3"}) {
    SCOPED_TRACE(concat(type, ", case ", next));
    RandomProgram program;
    const BufferId out = program.attention(program.attention_over(shapes.at(next++ % shapes.size())));
    expect_matches(program.ending_in(out), kAttention, 140, CacheFormat::parse(type));
  }
}

TEST_P(Ops, AttentionOverLongSequencesInSmallCaches) {
  steps_ = {{1, 4}, {6, 1}, {1, 1000}};
  for (const char* type : {"fp8", "q4"}) {
    RandomProgram program;
    const int heads = on_cpu() ? 2 : 70;
    const BufferId out = program.attention(program.attention_over({heads, heads, 32}));
    expect_matches(program.ending_in(out), kAttention, 600, CacheFormat::parse(type));
  }
}

/// Two layers with every fusion: shared inputs in mixed formats, norms around products, and a head.
Program layers() {
  constexpr int kHidden = 320;
  RandomProgram program;
  const auto linear = [&](BufferId in, int inputs, int outputs, exl3::Format format = {}) {
    return program.linear(in, program.add_matrix(program.trellis(inputs, outputs, format)));
  };
  BufferId x = program.input(kHidden);
  for (int layer = 0; layer < 2; ++layer) {
    op::Attention attention{};
    attention.shape = {6, 2, 48, 0.1F};
    attention.rotations = program.rotations(plain_rope(24));
    BufferId in = program.rms_norm(x, program.norm_weights(kHidden));
    attention.q = linear(in, kHidden, 288);
    attention.k = linear(in, kHidden, 96, {Codebook::kMcg, 10});
    attention.v = program.linear(in, program.add_matrix(plain_matrix(program.normal({96, kHidden}, 0.05F))));
    x = program.add(x, linear(program.attention(attention), 288, kHidden, {Codebook::kMul1, 5}));
    in = program.rms_norm(x, program.norm_weights(kHidden));
    const BufferId gate = linear(in, kHidden, 500);
    const BufferId down = linear(program.gate(gate, linear(in, kHidden, 500), Activation::kSilu), 500, kHidden);
    x = program.add(x, layer == 0 ? program.rms_norm(down, program.norm_weights(kHidden)) : down);
  }
  const BufferId selected = program.select_rows(x);
  const BufferId logits =
      linear(program.rms_norm(selected, program.norm_weights(kHidden)), kHidden, 300, {Codebook::kMul1, 12});
  return std::move(program).finish(logits);
}

TEST_P(Ops, WholeLayers) { expect_matches(layers(), kAttention); }

TEST_P(Ops, ADecodedRowHasTheSameBitsWhateverItsNeighbours) {
  const Program program = layers();
  const std::vector<TokenId> tokens = random_tokens(150, RandomProgram::kTokens, 1);
  const std::vector<TokenId> others = random_tokens(150, RandomProgram::kTokens, 2);
  Loaded loaded(backend(), program, {12});
  const auto alone = loaded.run({tokens}, 1).front();
  EXPECT_TRUE(loaded.run({tokens}, 4).front() == alone);
  EXPECT_TRUE(loaded.run({others, others, others, tokens}, 1).back() == alone);
}

TEST_P(Ops, NaNsLeftInAPageDontReachItsNextOwner) {
  RandomProgram program;
  std::vector<float> values(128, 1);
  std::fill_n(values.begin(), 64, NAN);
  op::Attention attention{};
  attention.shape = {1, 1, 64, 1};
  attention.q = attention.k = attention.v =
      program.embed(program.add_matrix(plain_matrix(float_tensor(values, {2, 64}))));
  const Program built = program.ending_in(program.attention(attention));
  for (const char* type : {"f16", "fp8", "q8"}) {
    Loaded loaded(backend(), built, {1, CacheFormat::parse(type)});
    const Vector clean = run_reference(built, std::vector{1}, CacheFormat::parse(type)).front();
    for (const int rows : {1, 10}) {
      EXPECT_TRUE(std::isnan(loaded.run({std::vector<TokenId>(64, 0)}, 64).front().at(63).front()));
      EXPECT_LT(relative_error(loaded.run({std::vector<TokenId>(10, 1)}, rows).front().at(9), clean),
                type == std::string("f16") ? kExact : kAttention);
    }
  }
}

TRELLIQ_OP_TESTS(Ops);

}  // namespace
}  // namespace trelliq::test
