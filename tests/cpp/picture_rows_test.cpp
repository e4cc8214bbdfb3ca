// What pictures, and the families that take them, ask of a language model's operations.

#include <cmath>
#include <utility>

#include "core/text.hpp"
#include "support/op_test.hpp"

namespace trelliq::test {
namespace {

constexpr int kTableTokens = RandomProgram::kTokens;

class PictureRows : public OpTest {
 protected:
  /// Runs of rows with embeddings and lone ones, at the start, across a page and at the end of the sequences.
  void give_embeddings(const Program& program, int length) {
    RandomProgram source;
    const auto embedding = [&] { return source.normal({program.embedding.floats()}, 1, DType::kF32).floats(); };
    extras_.embeddings.clear();
    for (int index = 0; index < length; ++index) {
      const bool has = index < 2 || index % 11 == 5 || (index >= 30 && index < 67) || index == length - 1;
      if (has) extras_.embeddings[index] = embedding();
    }
    other_extras_.embeddings = {{1, embedding()}, {2, embedding()}, {5, embedding()}};
  }

  void expect_injected(const Program& program, double tolerance, int length = 80) {
    give_embeddings(program, length);
    expect_matches(program, tolerance, length);
  }
};

/// The sum of layers with these windows, each with its own inputs and a shape that differs from the one before.
Program windowed_layers(const std::vector<int>& windows, int longest_span = 0) {
  RandomProgram program;
  std::optional<BufferId> sum;
  for (std::size_t layer = 0; layer < windows.size(); ++layer) {
    AttentionShape shape = std::to_array<AttentionShape>({{2, 1, 64}, {4, 4, 32}, {1, 1, 128}}).at(layer % 3);
    shape.window = windows[layer];
    const BufferId out = program.attention(program.attention_over(shape));
    sum = sum ? program.add(*sum, out) : out;
  }
  Program built = program.ending_in(sum.value());
  built.longest_span = longest_span;
  return built;
}

TEST_P(PictureRows, EmbedScalesTheTablesRows) {
  for (const bool into_a_product : {false, true}) {
    RandomProgram program;
    const Matrix table = plain_matrix(program.normal({kTableTokens, 300}, 1, DType::kBF16));
    BufferId x = program.embed(program.add_matrix(table), 50.5F);
    if (into_a_product) x = program.add(x, program.project(x, 300, 300));
    expect_matches(program.ending_in(x), into_a_product ? kOneProduct : kExact, 20);
  }
}

TEST_P(PictureRows, InjectReplacesAScaledEmbedding) {
  for (const int width : {4, 200, on_cpu() ? 256 : 5120}) {
    SCOPED_TRACE(width);
    RandomProgram program;
    const MatrixId table = program.add_matrix(plain_matrix(program.normal({kTableTokens, width})));
    expect_injected(program.ending_in(program.inject(program.embed(table, 3), 0)), kExact);
  }
}

TEST_P(PictureRows, InjectAddsLaterParts) {
  for (const int width : {132, on_cpu() ? 256 : 2560}) {
    SCOPED_TRACE(width);
    RandomProgram program;
    // Directly after an embedding, after a sum, and after another of its kind.
    const BufferId first = program.inject(program.input(width), 3);
    const BufferId second = program.inject(program.add(first, program.input(width)), 1);
    expect_injected(program.ending_in(program.inject(second, 2)), kExact);
  }
}

TEST_P(PictureRows, InjectLeavesItsInputAsItWas) {
  RandomProgram program;
  const BufferId in = program.input(200);
  const BufferId replaced = program.inject(in, 0);
  const BufferId both = program.concat(replaced, program.inject(in, 1));
  expect_injected(program.ending_in(program.concat(both, program.concat(in, program.inject(program.input(200), 0)))),
                  kExact);
}

TEST_P(PictureRows, InjectBetweenLayers) {
  for (const int width : {200, 256}) {
    SCOPED_TRACE(width);
    RandomProgram program;
    BufferId x = program.inject(program.input(width), 0);
    for (int layer = 0; layer < 3; ++layer) {
      const BufferId in = program.normed(x, width);
      const BufferId gate = program.project(in, width, 128);
      const BufferId inner = program.gate(gate, program.project(in, width, 128), Activation::kSilu);
      x = program.add(x, program.project(inner, 128, width));
      // So one is followed by a layer's norm, and one by the choice of rows.
      if (layer != 1) x = program.inject(x, 1 + layer / 2);
    }
    const BufferId result = program.project(program.normed(program.select_rows(x), width), width, 130);
    expect_injected(std::move(program).finish(result), kAttention, on_cpu() ? 40 : 300);
  }
}

TEST_P(PictureRows, AWholeStepOfEmbeddings) {
  RandomProgram program;
  const Program built = program.ending_in(program.inject(program.inject(program.input(64), 0), 1));
  const int length = 2 * backend().footprint(built).max_rows + 3;
  for (int index = 0; index < length; ++index) extras_.embeddings[index] = program.normal({128}).floats();
  steps_ = {{1, length}};
  expect_matches(built, kExact, length);
}

TEST_P(PictureRows, QueriesGrowWithTheirPositions) {
  extras_.shift = 13;
  other_extras_.shift = 100;
  for (const bool plain : {true, false}) {
    RandomProgram program;
    op::Attention attention = program.attention_over(plain ? AttentionShape{4, 1, 128} : AttentionShape{4, 2, 48});
    attention.shape.scale /= 2;
    attention.growth = {0.5F, 20};
    if (!plain) {
      attention.rotations = program.rotations(plain_rope(24));
      attention.q_norm = program.norm_weights(48);
    }
    expect_matches(program.ending_in(program.attention(attention)), kAttention, 90);
  }
}

TEST_P(PictureRows, ShortSpansSeeAhead) {
  // At the start, side by side, across pages, and at the end.
  extras_.spans = {{0, 2}, {4, 4}, {8, 4}, {13, 3}, {63, 2}, {126, 4}, {136, 4}};
  other_extras_.spans = {{2, 2}};
  for (const int window : {kMaxContext, 1, 3, 37}) {
    SCOPED_TRACE(window);
    expect_matches(windowed_layers({window}, 4), kAttention);
  }
}

TEST_P(PictureRows, ShortSpansFarIntoASequence) {
  const int length = on_cpu() ? 260 : 1100;
  // Each crosses a place where attention may be split.
  for (int edge = 32; edge < length; edge += 32) extras_.spans[edge - 1 - edge / 32 % 3] = 4;
  steps_ = {{1, 1}, {3, 1}, {1, 1000}};
  expect_matches(windowed_layers({kMaxContext, 100}, 4), kAttention, length);
}

TEST_P(PictureRows, LongSpansSeeAhead) {
  extras_.spans = {{3, 70}, {90, 256}, {346, 9}};
  other_extras_.spans = {{1, 4}};
  steps_ = {{1, 1}, {3, 6}, {1, 1000}};
  for (const int window : {kMaxContext, 37, 200}) {
    SCOPED_TRACE(window);
    expect_matches(windowed_layers({window}, 256), kAttention, 360);
  }
}

TEST_P(PictureRows, SpansInEveryShapeAndTypeOfCache) {
  extras_.spans = {{2, 4}, {10, 70}};
  steps_ = {{1, 1}, {2, 60}};
  for (const auto& [shape, type] : {std::pair(AttentionShape{8, 4, 256, 0, 50}, "f16"),
                                    {{9, 3, 80}, "f16"},
                                    {{4, 1, 128, 0, 50}, "fp8"},
                                    {{1, 1, 288, 0, 50}, "f16"},
                                    {{4, 2, 64}, "k8v5"}}) {
    SCOPED_TRACE(concat(shape.heads, " heads of ", shape.head_dim, " in ", type));
    RandomProgram program;
    Program built = program.ending_in(program.attention(program.attention_over(shape)));
    built.longest_span = 70;
    expect_matches(built, kAttention, 84, CacheFormat::parse(type));
  }
}

TEST_P(PictureRows, SpansInALongPromptWithBroadHeads) {
  extras_.spans = {{2, 4}, {10, 70}};
  steps_ = {{2, 1000}};
  RandomProgram program;
  Program built = program.ending_in(program.attention(program.attention_over({6, 2, 288, 0, 50})));
  built.longest_span = 70;
  expect_matches(built, kAttention, on_cpu() ? 84 : 300);
}

TEST_P(PictureRows, ASpanBetweenDecodingRows) {
  constexpr int kBefore = 61;
  for (const int span : {2, 4, 70, 256}) {
    SCOPED_TRACE(span);
    const Program program = windowed_layers({kMaxContext, 37}, span + 2);
    ASSERT_GE(backend().footprint(program).max_rows, span + 2);
    const Extras extras = {.spans = {{kBefore, span}}};
    const std::vector<TokenId> tokens = random_tokens(kBefore + span, kTableTokens, 1);
    const std::vector<TokenId> others = random_tokens(kBefore + 1, kTableTokens, 2);
    const Rows expected = run_reference(program, tokens, {}, extras);
    const Vector other_expected = run_reference(program, others).back();
    Loaded loaded(backend(), program, {15});
    std::vector<Feed> feeds = {
        {others, 0, kBefore, 0, 0, 0}, {tokens, 0, kBefore, 0, 0, 1, {}, &extras}, {others, 0, kBefore, 0, 0, 2}};
    loaded.step(feeds, 3);
    for (Feed& feed : feeds) feed.first = std::exchange(feed.end, static_cast<int>(feed.tokens.size()));
    const std::vector<Results> results = loaded.step(feeds, 3);
    for (const int slot : {0, 2}) EXPECT_LT(relative_error(results[slot].at(kBefore), other_expected), kAttention);
    for (const auto& [index, actual] : results[1])
      ASSERT_LT(relative_error(actual, expected[index]), kAttention) << index;
  }
}

TEST_P(PictureRows, ASpanHasTheSameBitsWhateverItsNeighbours) {
  const Program program = windowed_layers({kMaxContext, 37}, 3);
  const std::vector<TokenId> tokens = random_tokens(70, kTableTokens, 1);
  const Extras extras = {.spans = {{5, 2}, {62, 3}}};
  Loaded loaded(backend(), program, {4});
  const Results alone = loaded.run({tokens}, 1, {&extras, 1}).front();
  EXPECT_TRUE(loaded.run({random_tokens(70, kTableTokens, 2), tokens}, 1, std::array{Extras(), extras}).back() ==
              alone);
}

TEST_P(PictureRows, LayersOfBothPools) {
  other_length_ = on_cpu() ? 7 : 130;
  expect_matches(windowed_layers({37, kMaxContext, 70, 37, kMaxContext}), kAttention, on_cpu() ? 140 : 400);
}

TEST_P(PictureRows, LayersOfBothPoolsInAnySteps) {
  const Program program = windowed_layers({kMaxContext, 20});
  expect_matches_in_any_steps(program, kAttention, 160);
  expect_same_bits_in_any_steps(program, 100);
}

TEST_P(PictureRows, EachPoolHasPagesOfItsOwnSize) {
  const auto bytes = [&](const std::vector<int>& windows, Pool pool) {
    return backend().page_bytes(windowed_layers(windows), {}, pool);
  };
  // Keys and values in fp16: of 64 and 128 channels in the first and last layers. A GPU pads the middle one's heads.
  EXPECT_EQ(bytes({9, kMaxContext, 70}, Pool::kWindow), kPageTokens * 4 * (64 + 128));
  EXPECT_EQ(bytes({9, kMaxContext, 70}, Pool::kWhole), kPageTokens * 4 * (on_cpu() ? 128 : 256));
  EXPECT_EQ(bytes({9}, Pool::kWhole), 0);
  EXPECT_EQ(bytes({kMaxContext}, Pool::kWindow), 0);
}

TEST_P(PictureRows, AWindowMovesOnThroughThreePages) {
  const Program program = windowed_layers({50, kMaxContext});
  const std::vector<TokenId> tokens = random_tokens(330, kTableTokens, 1);
  const Rows expected = run_reference(program, tokens);
  Loaded loaded(backend(), program, {.pages = 6, .window_pages = 3});
  for (const int rows : {3, 20, 70}) {
    const std::vector<Results> results = loaded.run({tokens}, rows);
    for (const auto& [index, actual] : results.front()) {
      ASSERT_LT(relative_error(actual, expected[index]), kAttention)
          << "at token " << index << ", " << rows << " rows a step";
    }
  }
}

TEST_P(PictureRows, PagesOutsideTheWindowAreNeverRead) {
  // The neighbour, whose pages those entries name, has NaN keys and values: masking them isn't enough.
  RandomProgram program;
  std::vector<float> values = program.normal({kTableTokens, 64}).floats();
  std::fill_n(values.end() - 64, 64, NAN);
  op::Attention attention{};
  attention.shape = {1, 1, 64, 0.02F, 40};
  attention.q = attention.k = attention.v = program.input_of(values);
  const Program built = program.ending_in(program.attention(attention));
  const std::vector<TokenId> tokens = random_tokens(on_cpu() ? 256 : 640, kTableTokens - 1, 1);
  const std::vector<TokenId> spoiled(tokens.size(), kTableTokens - 1);
  const Rows expected = run_reference(built, tokens);
  Loaded loaded(backend(), built, {2 * static_cast<int>(tokens.size()) / kPageTokens});
  EXPECT_TRUE(std::isnan(loaded.run({tokens, spoiled}, 64).back().at(0).front()));
  for (const int rows : {1, 4, 13, 64, 150}) {
    const std::vector<Results> results = loaded.run({tokens, {}}, rows);
    for (const auto& [index, actual] : results.front()) {
      ASSERT_LT(relative_error(actual, expected[index]), kAttention)
          << "at token " << index << ", " << rows << " rows a step";
    }
  }
}

TEST_P(PictureRows, PagesOfBothPoolsAreCopied) {
  using Route = PageCopy::Route;
  constexpr int kSlots = 3;
  constexpr int kPages = 3;
  constexpr int kPrompt = 150;
  const Program program = windowed_layers({100, kMaxContext, 100});
  const std::vector<TokenId> tokens = random_tokens(kPrompt + 1, kTableTokens, 1);
  const std::vector<TokenId> others = random_tokens(kPrompt + 1, kTableTokens, 2);
  for (const char* type : {"f16", "k8v5"}) {
    SCOPED_TRACE(type);
    Loaded loaded(
        backend(), program,
        {.pages = 9, .format = CacheFormat::parse(type), .host_pages = 3, .window_pages = 12, .host_window_pages = 5});
    const auto step = [&](const std::vector<TokenId>& fed, int slot, int first, int end, const Batch& batch = {}) {
      const Feed feed = {fed, first, end, 0, 0, slot};
      return loaded.step({&feed, 1}, kSlots, batch).front();
    };
    // From one slot's pages to another's, the host's taking the place of either.
    const auto copies = [&](Route route, int from, int to) {
      std::vector<PageCopy> list;
      for (const Pool pool : {Pool::kWhole, Pool::kWindow}) {
        for (int page = 0; page < kPages; ++page) {
          const int on_host = pool == Pool::kWhole ? page : 4 - 2 * page;
          list.push_back({route, route == Route::kFromHost ? on_host : loaded.page_of(pool, from, page, kSlots),
                          route == Route::kToHost ? on_host : loaded.page_of(pool, to, page, kSlots), pool});
        }
      }
      return list;
    };
    const auto resumed = [&](int slot, std::vector<PageCopy> made) {
      return step(tokens, slot, kPrompt, kPrompt + 1, {.copies = std::move(made)});
    };
    step(tokens, 0, 0, kPrompt);
    const Results expected = resumed(0, {});
    step(others, 1, 0, kPrompt, {.backups = copies(Route::kToHost, 0, 0)});
    EXPECT_TRUE(resumed(2, copies(Route::kOnDevice, 0, 2)) == expected);
    step(others, 0, 0, kPrompt);
    EXPECT_FALSE(resumed(0, {}) == expected);
    EXPECT_TRUE(resumed(0, copies(Route::kFromHost, 0, 0)) == expected);
    // Pages leave before the step that overwrites them.
    step(others, 1, kPrompt, kPrompt + 1, {.copies = copies(Route::kToHost, 1, 0)});
    step(others, 2, 0, kPrompt, {.copies = copies(Route::kToHost, 2, 0)});
    EXPECT_TRUE(resumed(1, copies(Route::kFromHost, 0, 1)) == expected);
  }
}

TRELLIQ_OP_TESTS(PictureRows);

}  // namespace
}  // namespace trelliq::test
