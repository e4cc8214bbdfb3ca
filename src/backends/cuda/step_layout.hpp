#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cuda/stages.hpp"

namespace trelliq::cuda {

/// Whether any row sees those after it, which only tiles of queries allow.
bool looks_ahead(std::span<const Row> rows);

/// Where the parts of a StepView lie for one plan. The page tables come last, so a step is one short copy.
class StepLayout {
 public:
  explicit StepLayout(int max_rows);

  [[nodiscard]] std::int64_t bytes(std::int64_t page_entries) const;
  [[nodiscard]] StepView view(std::byte* base, TokenId* drawn) const;
  StepCounts write(const Batch& batch, std::byte* base) const;

 private:
  void list_attention(const Batch& batch, int first, int end, std::byte* base, StepCounts& counts) const;
  void list_state_runs(const Row& row, int first, int end, std::byte* base, StepCounts& counts) const;

  int max_rows_;
  std::int64_t outputs_;
  std::int64_t rows_;
  std::int64_t lone_rows_;
  std::int64_t query_tiles_;
  std::int64_t short_runs_;
  std::int64_t long_runs_;
  std::int64_t state_chunks_;
  std::int64_t pages_;
};

}  // namespace trelliq::cuda
