#include "backends/cpu/workspace.hpp"

#include <algorithm>

#include "backends/arena.hpp"
#include "backends/cpu/operations.hpp"
#include "backends/cpu/sampler.hpp"

namespace trelliq::cpu {
namespace {

std::int64_t most_temporary_floats(const Program& program, int max_rows) {
  std::int64_t most = 0;
  const auto count = [&](const auto& operation) {
    if constexpr (requires { temporary_floats(program, operation, max_rows); }) {
      most = std::max(most, temporary_floats(program, operation, max_rows));
    }
  };
  for (const Pass& pass : program.passes) {
    for (const Op& op : pass.ops) std::visit(count, op);
  }
  return most;
}

}  // namespace

WorkLayout::WorkLayout(const Program& program, int max_rows, int threads)
    : buffers(program.buffers.size()),
      scratch_floats(std::max<std::int64_t>(
          {max_rows * exl3::kBlock, kMaxDeltaDim * kMaxDeltaDim, kDrawScratch * stride_of({program.result_width()})})) {
  constexpr std::int64_t kFloat = sizeof(float);
  Arena common;
  temporary = common.take(kFloat * most_temporary_floats(program, max_rows));
  scratch = common.take(kFloat * scratch_floats * threads);
  for (const Pass& pass : program.passes) {
    Arena arena = common;
    const std::vector<int> last_reads = program.last_reads(pass);
    for (int index = 0; index < std::ssize(pass.ops); ++index) {
      if (const auto out = output_of(pass.ops[index])) {
        const Buffer& buffer = program.buffers[*out];
        buffers[*out] =
            arena.take(kFloat * stride_of(buffer) * (buffer.selected ? std::min(max_rows, kMaxOutputs) : max_rows));
      }
      for (const BufferId input : inputs_of(pass.ops[index])) {
        if (last_reads[input] == index) arena.release(buffers[input]);
      }
    }
    bytes = std::max(bytes, arena.size());
  }
}

Workspace::Workspace(const LoadedProgram& loaded_program, const Pages& all_pages, int max_rows)
    : loaded(loaded_program),
      program(loaded.program),
      pages(all_pages),
      layout_(program, max_rows, loaded.threads),
      memory_(layout_.bytes),
      pool_(loaded.threads) {
  sequences_.reserve(max_rows);
  sequence_of_.reserve(max_rows);
}

void Workspace::begin(const Batch& batch) {
  batch_ = &batch;
  sequences_.clear();
  sequence_of_.clear();
  for (int index = 0; index < rows(); ++index) {
    if (index == 0 || row(index).pages != row(index - 1).pages) sequences_.push_back({index, index});
    ++sequences_.back().end;
    sequence_of_.push_back(static_cast<int>(sequences_.size()) - 1);
  }
}

void Workspace::zero_padding(BufferId id, int index) const {
  std::fill(at(id, index) + width(id), at(id, index + 1), 0.0F);
}

}  // namespace trelliq::cpu
