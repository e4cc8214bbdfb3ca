#pragma once

// What the kernels are told to do. A stage is several fused operations of a Program, and needs all earlier stages to
// have finished. Rows are fp32, padded with zeros to whole blocks of 128.

#include <cstdint>

#include "backends/batch.hpp"
#include "backends/cache_format.hpp"
#include "backends/cuda/weight_layout.hpp"
#include "models/spec.hpp"

namespace trelliq::cuda {

/// A stored buffer that may be unfinished. Its reader adds up the parts, then applies whichever of these are present:
/// the Hadamard transform with `scales`, the norm's factor, the bias. So a product's blocks never wait for each other,
/// and a norm needs no pass of its own: its factor commutes with the product that follows it.
struct Source {
  float* values;  ///< [part][row][stride]
  const std::uint16_t* scales;
  const float* bias;
  const float* squares;  ///< [row][square_blocks]: the sums of squares of the norm's input.
  int parts;
  int part_stride;
  int stride;
  int square_blocks;
  float inverse_width;
  float eps;
};

/// An int8 MMA has 8 columns, and a row's 16-bit activations take two.
constexpr int kStepRows = 4;

constexpr int kHeadsPerTask = 8;

/// The tasks for each span of a row's keys, if one takes this many query heads.
inline int row_tasks(const AttentionShape& shape, int heads) { return shape.kv_heads * ceil_div(shape.group(), heads); }

/// Attention over each span of a KeySplit.
struct Partials {
  float* values;    ///< [row][max_splits][heads * head_dim]
  float* log_sums;  ///< [row][max_splits][heads]: log2 of each span's softmax denominator.
  AttentionShape shape;
  int max_splits;
  int granule_bits;  ///< Spans are whole granules of keys.

  [[nodiscard]] TRELLIQ_HOST_DEVICE int granules(int keys) const { return ((keys - 1) >> granule_bits) + 1; }
};

/// The keys that a row sees, cut into equal spans. The cuts depend on that row alone, never on its batch.
struct KeySplit {
  int first;  ///< The first visible key.
  int base;   ///< Where span 0 starts.
  int span = 0;
  int count = 0;

  TRELLIQ_HOST_DEVICE KeySplit(const Partials& partials, int index)
      : first(partials.shape.first_visible(index)), base(first & -kTile) {
    const int granules = partials.granules(index + 1 - base);
    const int each = quick_div(granules - 1, partials.max_splits) + 1;
    span = each << partials.granule_bits;
    count = quick_div(granules - 1, each) + 1;
  }
};

/// Those that a Feed may have.
TRELLIQ_HOST_DEVICE constexpr bool is_sigmoidal(Activation activation) {
  return activation == Activation::kSilu || activation == Activation::kGeluTanh;
}

enum class FeedKind : std::uint8_t { kCopy, kAdd, kGate, kEmbed, kMerge, kHeadGate };

/// A value that one warp can compute, a block of one row at a time, so it is computed where it is used.
struct Feed {
  FeedKind kind;
  Activation activation;
  bool selected;  ///< Whether it has a row for each output.
  bool selects;   ///< Whether its operands have all rows even so.
  int blocks;
  Source a;  ///< For kHeadGate, and kMerge if it has parts: attention's queries and gates.
  Source b;
  Partials partials;       ///< For kMerge; kHeadGate uses its shape.
  const std::byte* table;  ///< For kEmbed: a plain matrix.
  int table_tiles;
  float scale;
  float* kept;               ///< If set, gets the value before the norm: the residual stream.
  const float* norm_weight;  ///< If set, the value is multiplied by it, and `squares` gets what Source needs.
  float* squares;

  [[nodiscard]] TRELLIQ_HOST_DEVICE bool is_pair() const { return kind <= FeedKind::kGate; }
  /// Whether its value before the norm lies finished in `a`.
  [[nodiscard]] bool is_one_load() const {
    return kind == FeedKind::kCopy && !selects && a.parts == 1 && a.scales == nullptr && a.square_blocks == 0 &&
           a.bias == nullptr && b.parts == 0;
  }
};

/// One part of the step's embeddings, for the rows that have one.
struct Injection {
  const float* values;  ///< Null if there is none.
  int stride;
  int width;
  bool replaces;
};

/// Stores a Feed that no product takes.
struct StoreStage {
  Feed feed;
  float* out;
  Injection injection;
};

enum class MapKind : std::uint8_t { kActivate, kGate, kAdd, kSoftCap, kXielu };

/// The functions of single channels that a Feed leaves out, as few models have them and every product would carry them.
struct MapStage {
  MapKind kind;
  Activation activation;
  bool selected;
  int width;
  Source a;
  Source b;  ///< Without parts if there is none.
  float a_gain;
  float b_gain;
  float cap;
  op::Xielu xielu;
  float* out;
};

struct RowNorm {
  const float* weight;
  const float* bias;  ///< If set, the norm also takes off the mean.
  float eps;
  int heads;
};

/// The norms that can't leave one factor for a row to their readers: those that centre, and those of single heads.
struct NormStage {
  Feed feed;
  RowNorm norm;
  int width;
  float* out;
};

struct ConcatStage {
  Source a;
  Source b;
  float* out;
  int a_width;
  int blocks;
  bool selected;
};

/// One operation's part of every slot.
struct SlotPart {
  std::byte* first;
  std::int64_t stride;

  [[nodiscard]] TRELLIQ_HOST_DEVICE std::byte* of(int slot) const { return first + slot * stride; }
};

/// A history is a ring of rows, by index. A step that starts as far back as it may needs the one before that.
constexpr int kHistoryTokens = kRewindTokens + 1;

/// Recall, or without `out`, Keep.
struct HistoryStage {
  Source in;
  SlotPart history;
  float* out;
  int blocks;
};

struct RotationStage {
  const float* frequencies;  ///< [pairs], then the long ones.
  const RopeAxis* axes;
  float* out;  ///< [row][stride]
  RopeStretch stretch;
  float amplitude;
  int pairs;
  int stride;
};

/// The most rows in a tile of the wide product, and the bytes that each has in a run of 64 inputs.
constexpr int kWideRows = 256;
constexpr int kWideRowBytes = 128;

/// A block of one row as the step kernel's products take it: divided by its largest size.
struct alignas(16) StagedBlock {
  std::uint32_t words[kBlock / 2];  // NOLINT(*-avoid-c-arrays): halves, or for mul1 128 high bytes and 128 low bytes.
  float largest;
  float total_size;  ///< At least the sum of the block's sizes.
  int offset;        ///< What mul1's constant term adds to each sum over the block.
};

struct Product {
  DeviceMatrix matrix;
  float* out;  ///< [part][row][16 * matrix.tiles]. A part is the sum over `part_blocks` blocks of inputs.
  int part_stride;
  int part_blocks;
  StagedBlock* staged;  ///< The step kernel only: [block][kStepRows].
  // Tiled kernels only: the input in fp16, [row][128 * matrix.blocks], and what to multiply each row by.
  std::uint16_t* input;
  float* row_scales;
  bool wide;  ///< Whether the input is instead [tile of rows][run][row], in MMA order.

  [[nodiscard]] TRELLIQ_HOST_DEVICE std::byte* wide_input(int row, int block, int run) const {
    const std::int64_t runs = (std::int64_t{row / kWideRows} * matrix.blocks + block) * 2 + run;
    return reinterpret_cast<std::byte*>(input) + (runs * kWideRows + row % kWideRows) * kWideRowBytes;
  }

  [[nodiscard]] TRELLIQ_HOST_DEVICE int parts() const { return ceil_div(matrix.blocks, part_blocks); }
};

constexpr int kMaxProducts = 3;

/// Products that share an input.
struct ProductStage {
  Feed feed;
  Product products[kMaxProducts];  // NOLINT(*-avoid-c-arrays): std::array isn't device code.
  int count;
};

struct HeadNorm {
  const float* weight;  ///< May be null.
  float eps;
};

constexpr int kWidestHead = 256;

/// Heads are padded with zeros to a size that the kernels are compiled for.
TRELLIQ_HOST_DEVICE constexpr int padded_head_dim(int head_dim) {
  return head_dim <= 128 ? round_up(head_dim, 64) : kWidestHead;
}

/// A soft cap for scores that aren't scaled yet. Its constants come ready, so that no kernel keeps them in registers.
struct ScoreCap {
  float limit;     ///< 0 if there is none.
  float exponent;  ///< 2 * log2(e) / limit
};

struct AttentionStage {
  Source q;
  Source k;
  Source v;
  int q_stride;  ///< From one head's query to the next.
  HeadNorm q_norm;
  HeadNorm k_norm;
  QueryGrowth growth;
  const float* rotations;  ///< [row][rotation_stride]; null if `pairs` is 0.
  int rotation_stride;
  int pairs;
  Pairing pairing;
  bool causal;
  ScoreCap cap;
  const float* sinks;  ///< May be null.
  std::byte* cache;    ///< [page][kv head][keys, values], for the padded head_dim.
  CacheFormat format;
  Pool pool;
  Partials partials;
  std::uint16_t* queries;  ///< For tiled kernels and broad heads: fp16 [row][head][padded head_dim].
  float* out;              ///< Tiled kernels only: the finished result.
  int out_stride;

  [[nodiscard]] TRELLIQ_HOST_DEVICE bool has_plain_scores() const { return cap.limit == 0 && sinks == nullptr; }
  [[nodiscard]] TRELLIQ_HOST_DEVICE int last_visible(const Row& row) const {
    return causal ? row.index : row.last_visible();
  }
};

/// CacheKeys: it has no queries and no result.
struct AppendStage {
  AttentionStage attention;
};

constexpr int kQueryTileRows = 128;

/// Adjacent rows of one sequence.
struct QueryTile {
  int first_row;
  int rows;
};

/// Rows of one sequence, for recurrent state. A long run is folded whole. A short one has at most kRewindTokens, and
/// may follow a long one.
struct StateRun {
  int first_row;
  int rows;
  int folded;
  int first_chunk;  ///< Of a long run.
};

constexpr int kChunkTokens = 16;

/// Part of a long run.
struct StateChunk {
  int first_row;
  int run_begin;  ///< The rows of the whole run.
  int run_end;

  [[nodiscard]] TRELLIQ_HOST_DEVICE int rows() const {
    return run_end - first_row < kChunkTokens ? run_end - first_row : kChunkTokens;
  }
};

constexpr int most_state_chunks(int rows) {
  const int long_runs = rows / (kRewindTokens + 1);
  return rows / kChunkTokens + (long_runs < kMaxOutputs ? long_runs : kMaxOutputs);
}

struct StepCounts {
  int rows;
  int outputs;
  int lone_rows;
  int most_lone_keys;  ///< The longest of their sequences.
  int query_tiles;
  int short_runs;
  int long_runs;
  int state_chunks;
};

/// The step kernel's barrier. Each thread block counts itself into every copy and watches one, so that L2 spreads the
/// watchers over its slices.
struct alignas(256) Arrivals {
  unsigned count;
};
constexpr int kArrivalCopies = 8;

/// A Batch in device memory. Kernels read every size from here, so the same launches serve any batch.
struct StepView {
  Arrivals* arrivals;  ///< They come with the step so that they start at zero.
  StepCounts* counts;
  const Row* rows;
  const int* outputs;
  const int* lone_rows;  ///< Tiled kernels only: rows that attend one by one, as in decoding. Tiles cover the others.
  const QueryTile* query_tiles;
  const StateRun* short_runs;
  const StateRun* long_runs;
  const StateChunk* state_chunks;
  const int* pages;
  TokenId* drawn;  ///< The last token of each slot.
};

struct alignas(16) BlockSummary {
  float best;
  float sum;    ///< Of exp(logit - best).
  float score;  ///< The best among the allowed tokens, with noise if that settles the draw.
  TokenId token;
};

struct SampleStage {
  Source logits;            ///< Finished in place.
  float* candidates;        ///< As large as the logits: a copy for the sampling steps to change.
  BlockSummary* summaries;  ///< [output][blocks]
};

}  // namespace trelliq::cuda
