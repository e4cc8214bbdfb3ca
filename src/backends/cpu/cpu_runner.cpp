#include "backends/cpu/cpu_runner.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "backends/arena.hpp"
#include "backends/cpu/sampler.hpp"
#include "core/host_memory.hpp"
#include "core/thread_pool.hpp"

namespace trelliq::cpu {
namespace {

using exl3::kBlock;
using Head = std::array<float, kMaxHeadDim>;

/// Rows are padded to whole blocks, with zeros.
std::int64_t stride_of(const Buffer& buffer) { return round_up(buffer.width, kBlock); }

/// Offsets into the working memory.
struct Layout {
  std::vector<std::int64_t> buffers;
  std::int64_t prepared = 0;  // A product's input.
  std::int64_t scratch = 0;
  std::int64_t scratch_floats = 0;  // For each thread.
  std::int64_t bytes = 0;

  Layout(const Program& program, int max_rows, int threads) : buffers(program.buffers.size()) {
    constexpr std::int64_t kFloat = sizeof(float);
    const auto bytes_of = [&](const Buffer& buffer) {
      return kFloat * stride_of(buffer) * (buffer.selected ? std::min(max_rows, kMaxOutputs) : max_rows);
    };
    std::int64_t prepared_bytes = 0;
    for (const Op& op : program.ops) {
      const auto* linear = std::get_if<op::Linear>(&op);
      if (linear != nullptr) prepared_bytes = std::max(prepared_bytes, bytes_of(program.buffers[linear->in]));
    }
    Arena arena;
    prepared = arena.take(prepared_bytes);
    scratch_floats =
        std::max(std::int64_t{max_rows} * kBlock, kDrawScratch * stride_of(program.buffers[program.result]));
    scratch = arena.take(kFloat * scratch_floats * threads);
    const std::vector<int> last_reads = program.last_reads();
    for (int index = 0; index < std::ssize(program.ops); ++index) {
      const BufferId out = output_of(program.ops[index]);
      buffers[out] = arena.take(bytes_of(program.buffers[out]));
      for (const BufferId input : inputs_of(program.ops[index])) {
        if (last_reads[input] == index) arena.release(buffers[input]);
      }
    }
    bytes = arena.size();
  }
};

void rms_norm(const float* in, std::span<const float> weight, float eps, float* out) {
  double squares = 0;
  for (std::size_t i = 0; i < weight.size(); ++i) squares += double{in[i]} * in[i];
  const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(weight.size()) + eps));
  for (std::size_t i = 0; i < weight.size(); ++i) out[i] = in[i] * scale * weight[i];
}

/// Runs the operations one after another, each across the threads.
class CpuRunner final : public Runner {
 public:
  CpuRunner(const LoadedProgram& loaded, const Pages& pages, const RunnerOptions& options)
      : loaded_(loaded),
        program_(loaded.program),
        pages_(pages),
        drawable_(options.drawable),
        layout_(program_, options.max_rows, loaded.threads),
        memory_(layout_.bytes),
        pool_(loaded.threads) {
    sequence_starts_.reserve(options.max_rows + 1);
  }

  [[nodiscard]] bool queues() const override { return false; }

  void submit(const Batch& batch) override {
    batch_ = &batch;
    for (const PageCopy& copy : batch.copies) copy_page(copy);
    for (const PageCopy& copy : batch.backups) copy_page(copy);
    sequence_starts_.clear();
    for (int row = 0; row < std::ssize(batch.rows); ++row) {
      if (row == 0 || batch.rows[row].pages != batch.rows[row - 1].pages) sequence_starts_.push_back(row);
    }
    sequence_starts_.push_back(static_cast<int>(batch.rows.size()));
    for (const Op& op : program_.ops) {
      if (rows_of(output_of(op)) > 0) std::visit([this](const auto& operation) { run(operation); }, op);
    }
  }

  void draw(std::span<const Draw> draws) override {
    outputs_ = draws.size();
    pool_.for_each(static_cast<int>(draws.size()),
                   [&](int index, int thread) { deliver(draws[index], index, thread); });
  }

  std::span<const Sample> collect() override { return std::span(samples_).first(outputs_); }

 private:
  [[nodiscard]] float* floats_at(std::int64_t offset) const {
    return reinterpret_cast<float*>(memory_.data() + offset);
  }
  [[nodiscard]] float* scratch(int thread) const {
    return floats_at(layout_.scratch) + thread * layout_.scratch_floats;
  }
  [[nodiscard]] std::int64_t stride(BufferId id) const { return stride_of(program_.buffers[id]); }
  [[nodiscard]] float* at(BufferId id, int row) const { return floats_at(layout_.buffers[id]) + row * stride(id); }

  [[nodiscard]] int rows_of(BufferId id) const {
    return static_cast<int>(program_.buffers[id].selected ? batch_->outputs.size() : batch_->rows.size());
  }

  template <class Body>
  void for_rows(BufferId id, const Body& body) {
    pool_.for_each(rows_of(id), body);
  }

  void copy_page(const PageCopy& copy) const {
    const std::int64_t bytes = pages_.layout.page_bytes;
    const std::byte* from = copy.route == PageCopy::Route::kFromHost ? pages_.host : pages_.device;
    std::byte* to = copy.route == PageCopy::Route::kToHost ? pages_.host : pages_.device;
    std::copy_n(from + copy.from * bytes, bytes, to + copy.to * bytes);
  }

  void zero_padding(BufferId id, int row) const {
    std::fill(at(id, row) + program_.buffers[id].width, at(id, row + 1), 0.0F);
  }

  void run(const op::Embed& embed) {
    for_rows(embed.out, [&](int index, int) {
      const Row& row = batch_->rows[index];
      loaded_.matrices[embed.table].read_row(row.token == kLastDrawn ? drawn_.at(row.slot) : row.token,
                                             at(embed.out, index));
    });
  }

  void run(const op::Rotations& rotations) {
    const RopeSpec& rope = program_.ropes[rotations.rope];
    for_rows(rotations.out, [&](int index, int) {
      const Row& row = batch_->rows[index];
      float* out = at(rotations.out, index);
      for (int pair = 0; pair < rope.pairs(); ++pair) {
        const float angle =
            static_cast<float>(row.position) * rope_frequency(rope.frequencies[pair], rope.long_frequencies[pair],
                                                              rope.stretch, row.length, pair, rope.pairs());
        *out++ = rope.amplitude * std::cos(angle);
        *out++ = rope.amplitude * std::sin(angle);
      }
      zero_padding(rotations.out, index);
    });
  }

  void run(const op::RmsNorm& norm) {
    for_rows(norm.out, [&](int row, int) {
      rms_norm(at(norm.in, row), loaded_.vectors[norm.norm.weight], norm.norm.eps, at(norm.out, row));
      zero_padding(norm.out, row);
    });
  }

  void run(const op::Linear& linear) {
    const PackedMatrix& matrix = loaded_.matrices[linear.matrix];
    const int rows = rows_of(linear.in);
    float* prepared = floats_at(layout_.prepared);
    for_rows(linear.in, [&](int row, int) {
      for (int block = 0; block < matrix.input_blocks(); ++block) {
        matrix.prepare_input(at(linear.in, row), block, prepared + (std::int64_t{block} * rows + row) * kBlock);
      }
    });
    pool_.for_each(matrix.output_blocks(), [&](int block, int thread) {
      matrix.multiply(prepared, rows, block, scratch(thread), at(linear.out, 0));
    });
  }

  void run(const op::Gate& gate) {
    for_rows(gate.out, [&](int row, int) {
      loaded_.kernels.gate(gate.activation, at(gate.gate, row), at(gate.up, row), at(gate.out, row),
                           static_cast<int>(stride(gate.out)));
    });
  }

  void run(const op::Add& add) {
    for_rows(add.out, [&](int row, int) {
      std::transform(at(add.a, row), at(add.a, row + 1), at(add.b, row), at(add.out, row), std::plus());
    });
  }

  void run(const op::SelectRows& select) {
    for_rows(select.out, [&](int row, int) {
      std::copy_n(at(select.in, batch_->outputs[row]), stride(select.in), at(select.out, row));
    });
  }

  void run(const op::Attention& attention) {
    const int kv_heads = attention.shape.kv_heads;
    pool_.for_each(kv_heads, [&](int kv_head, int) {
      for (int row = 0; row < rows_of(attention.out); ++row) {
        append_to_cache(attention, kv_head, row);
        if (kv_head == 0) zero_padding(attention.out, row);
      }
    });
    for (std::size_t sequence = 0; sequence + 1 < sequence_starts_.size(); ++sequence) {
      // A sequence's queries for one head are numbered row by row, and taken a few at a time.
      const int first = sequence_starts_[sequence] * attention.shape.group();
      const int end = sequence_starts_[sequence + 1] * attention.shape.group();
      const int jobs = ceil_div(end - first, kQueriesAtOnce);
      pool_.for_each(jobs * kv_heads, [&](int job, int) {
        const int query = first + job % jobs * kQueriesAtOnce;
        attend(attention, job / jobs, query, std::min(kQueriesAtOnce, end - query));
      });
    }
  }

  /// Copies a head of q or k, normed and rotated.
  void position_head(const op::Attention& attention, const std::optional<NormWeights>& norm, const float* head, int row,
                     float* out) const {
    std::copy_n(head, attention.shape.head_dim, out);
    if (norm) rms_norm(out, loaded_.vectors[norm->weight], norm->eps, out);
    if (!attention.rotations) return;
    const float* rotation = at(*attention.rotations, row);
    const int pairs = program_.buffers[*attention.rotations].width / 2;
    for (int pair = 0; pair < pairs; ++pair, rotation += 2) {
      const float first = out[pair];
      out[pair] = first * rotation[0] - out[pairs + pair] * rotation[1];
      out[pairs + pair] = first * rotation[1] + out[pairs + pair] * rotation[0];
    }
  }

  /// In page 0.
  [[nodiscard]] std::byte* cached_head(const op::Attention& attention, int kv_head) const {
    const CacheLayout& layout = pages_.layout;
    return pages_.device + layout.layers[attention.cache] +
           kv_head * layout.format.head_bytes(padded_dim(attention.shape.head_dim));
  }

  void append_to_cache(const op::Attention& attention, int kv_head, int index) const {
    const Row& row = batch_->rows[index];
    const int head_dim = attention.shape.head_dim;
    const std::size_t padded = padded_dim(head_dim);
    Head key{};
    Head value{};
    position_head(attention, attention.k_norm, at(attention.k, index) + kv_head * head_dim, index, key.data());
    std::copy_n(at(attention.v, index) + kv_head * head_dim, head_dim, value.data());
    const std::int64_t page = batch_->pages[row.pages + row.index / kPageTokens] * pages_.layout.page_bytes;
    store_token(pages_.layout.format, cached_head(attention, kv_head) + page, row.index % kPageTokens,
                {key.data(), padded}, {value.data(), padded});
  }

  void attend(const op::Attention& attention, int kv_head, int first_query, int count) const {
    const AttentionShape& shape = attention.shape;
    const CacheFormat format = pages_.layout.format;
    const int padded = padded_dim(shape.head_dim);
    const auto rotate = [&](Head& head) {
      if (format.kind == CacheKind::kIntegers) rotate_groups(std::span(head).first(padded));
    };
    const auto row_of = [&](int i) { return (first_query + i) / shape.group(); };
    const auto channel_of = [&](int i) {
      return (kv_head * shape.group() + (first_query + i) % shape.group()) * shape.head_dim;
    };
    std::array<Head, kQueriesAtOnce> heads{};  // Each query, and then its result.
    std::array<Query, kQueriesAtOnce> queries{};
    for (int i = 0; i < count; ++i) {
      position_head(attention, attention.q_norm, at(attention.q, row_of(i)) + channel_of(i), row_of(i),
                    heads[i].data());
      for (float& value : heads[i]) value *= shape.scale;
      rotate(heads[i]);
      const int index = batch_->rows[row_of(i)].index;
      queries[i] = {heads[i].data(), shape.first_visible(index), index};
    }
    const std::byte* keys = cached_head(attention, kv_head);
    loaded_.kernels.attend({.queries = queries.data(),
                            .count = count,
                            .format = format,
                            .keys = keys,
                            .values = keys + format.side_bytes(format.key_bits, padded),
                            .page_bytes = pages_.layout.page_bytes,
                            .pages = &batch_->pages[batch_->rows[row_of(0)].pages],
                            .padded_dim = padded});
    for (int i = 0; i < count; ++i) {
      rotate(heads[i]);
      std::copy_n(heads[i].data(), shape.head_dim, at(attention.out, row_of(i)) + channel_of(i));
    }
  }

  void deliver(const Draw& wanted, int index, int thread) {
    const float* values = at(program_.result, index);
    if (wanted.values != nullptr) std::copy_n(values, program_.result_width(), wanted.values);
    if (wanted.choice == Choice::kNone) return;
    Sample& sample = samples_.at(index);
    cpu::draw({values, static_cast<std::size_t>(drawable_)}, wanted, scratch(thread), sample);
    if (wanted.choice != Choice::kGiven) drawn_.at(wanted.slot) = std::max(sample.token, 0);
  }

  const LoadedProgram& loaded_;
  const Program& program_;
  const Pages& pages_;
  int drawable_;
  Layout layout_;
  HostBuffer memory_;
  std::array<TokenId, kMaxOutputs> drawn_{};
  std::array<Sample, kMaxOutputs> samples_{};
  std::size_t outputs_ = 0;
  const Batch* batch_ = nullptr;
  std::vector<int> sequence_starts_;
  ThreadPool pool_;
};

}  // namespace

std::int64_t working_bytes(const Program& program, int max_rows, int threads) {
  return Layout(program, max_rows, threads).bytes;
}

std::unique_ptr<Runner> make_runner(const LoadedProgram& loaded, const Pages& pages, const RunnerOptions& options) {
  return std::make_unique<CpuRunner>(loaded, pages, options);
}

}  // namespace trelliq::cpu
