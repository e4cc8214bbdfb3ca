#pragma once

#include <memory>
#include <vector>

#include "backends/backend.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/packed_matrix.hpp"

namespace trelliq::cpu {

struct LoadedProgram {
  const Program& program;
  const Kernels& kernels;
  int threads;
  std::vector<PackedMatrix> matrices = {};
  std::vector<std::vector<float>> vectors = {};
};

/// The bytes of one page, across all cache layers.
std::int64_t page_bytes(const Program& program);
std::int64_t working_bytes(const Program& program, int max_rows, int threads);

/// `cache` holds whole pages, one after another.
std::unique_ptr<Runner> make_runner(const LoadedProgram& loaded, std::uint16_t* cache, const RunnerOptions& options);

}  // namespace trelliq::cpu
