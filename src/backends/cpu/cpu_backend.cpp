#include "backends/cpu/cpu_backend.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "backends/cpu/cpu_runner.hpp"
#include "core/host_memory.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "trelliq/error.hpp"

namespace trelliq::cpu {
namespace {

/// Enough rows to hide the decoding of the weights, and few enough for a block of their inputs to stay in L2.
constexpr int kMaxRows = 192;

/// Fastest first.
std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
      supported.push_back(&kAvx512Kernels);
    supported.push_back(&kAvx2Kernels);
  }
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

std::int64_t packed_bytes(const Program& program) {
  std::int64_t bytes = 0;
  for (const Matrix& matrix : program.matrices) bytes += PackedMatrix::bytes(matrix);
  return bytes;
}

class CpuPages final : public PageStore {
 public:
  CpuPages(const LoadedProgram& loaded, const PageOptions& options)
      : loaded_(loaded), pages_{CacheLayout(loaded.program, options.format), StateLayout(loaded.program)} {
    memory_ = HostBuffer((std::int64_t{options.pages} + options.host_pages) * pages_.layout.page_bytes);
    pages_.device = memory_.data();
    pages_.host = pages_.device + options.pages * pages_.layout.page_bytes;
    states_ = HostBuffer((std::int64_t{options.slots} + options.snapshots) * pages_.state.bytes());
    pages_.slots = states_.data<float>();
    pages_.snapshots = pages_.slots + options.slots * pages_.state.floats;
  }

  std::unique_ptr<Runner> make_runner(const RunnerOptions& options) override {
    return cpu::make_runner(loaded_, pages_, options);
  }

 private:
  const LoadedProgram& loaded_;
  Pages pages_;
  HostBuffer memory_;
  HostBuffer states_;
};

class CpuWeights final : public Weights {
 public:
  CpuWeights(const Program& program, const Kernels& kernels, int threads, const Progress& progress)
      : memory_(packed_bytes(program)), loaded_{program, kernels, threads} {
    memory_.prefer_huge_pages();
    for (const Tensor& vector : program.vectors) loaded_.vectors.push_back(vector.floats());
    std::vector<std::pair<std::size_t, int>> strips;
    for (std::byte* at = memory_.data(); const Matrix& matrix : program.matrices) {
      const int count = loaded_.matrices.emplace_back(matrix, kernels, at).strips();
      for (int strip = 0; strip < count; ++strip) strips.emplace_back(loaded_.matrices.size() - 1, strip);
      at += PackedMatrix::bytes(matrix);
    }
    LoadMeter meter(program, progress);
    ThreadPool(threads).for_each(static_cast<int>(strips.size()), [&](int index, int thread) {
      meter.add(loaded_.matrices[strips[index].first].pack_strip(strips[index].second), thread);
    });
    meter.finish();
  }

  [[nodiscard]] std::unique_ptr<PageStore> make_pages(const PageOptions& options) const override {
    return std::make_unique<CpuPages>(loaded_, options);
  }

 private:
  HostBuffer memory_;
  LoadedProgram loaded_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const DeviceOptions& options)
      : kernels_(choose_kernels(options.kernels)), threads_(options.threads > 0 ? options.threads : usable_cores()) {}

  [[nodiscard]] std::string name() const override { return "cpu"; }

  [[nodiscard]] std::string description() const override {
    return concat("CPU, ", threads_, threads_ == 1 ? " thread, " : " threads, ", kernels_.name, " kernels");
  }

  [[nodiscard]] std::int64_t free_memory() const override { return free_host_memory(); }

  [[nodiscard]] Footprint footprint(const Program& program) const override {
    return {.weights = program.weight_bytes(),
            .working = working_bytes(program, kMaxRows, threads_),
            .max_rows = kMaxRows,
            .invariant_rows = kMaxRows,
            .bands = {kMaxRows},
            .state = StateLayout(program).bytes()};
  }

  [[nodiscard]] std::int64_t page_bytes(const Program& program, CacheFormat format, Pool pool) const override {
    return pool == Pool::kWhole ? CacheLayout(program, format).page_bytes : 0;
  }

  [[nodiscard]] std::int64_t encoder_bytes(const Program& tower, int /*max_patches*/) const override {
    return tower.weight_bytes();
  }

  [[nodiscard]] std::unique_ptr<Encoder> load_encoder(const Program& /*tower*/, int /*max_patches*/) const override {
    throw DeviceError("The CPU backend runs no towers yet.");
  }

  [[nodiscard]] std::unique_ptr<Weights> load(const Program& program, const Progress& progress) const override {
    return std::make_unique<CpuWeights>(program, kernels_, threads_, progress);
  }

  [[nodiscard]] double copy_bandwidth() const override {
    // Several times any last-level cache.
    const std::int64_t share = std::min(1024 * kMiB, free_memory() / 4) / threads_;
    const HostBuffer memory(2 * share * threads_);
    memory.prefer_huge_pages();
    ThreadPool pool(threads_);
    pool.for_each(threads_, [&](int part, int) { std::memset(memory.data() + 2 * share * part, 1, 2 * share); });
    std::chrono::duration<double> best = std::chrono::hours(1);
    for (int run = 0; run < 5; ++run) {
      const auto start = std::chrono::steady_clock::now();
      pool.for_each(threads_, [&](int part, int) {
        std::byte* from = memory.data() + 2 * share * part;
        std::memcpy(from + share, from, share);
      });
      best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
    }
    return static_cast<double>(2 * share * threads_) / best.count();
  }

 private:
  const Kernels& kernels_;
  int threads_;
};

}  // namespace

const Kernels& choose_kernels(const std::string& name) {
  std::vector<std::string> names = {"auto"};
  for (const Kernels* kernels : supported_kernels()) {
    if (name == "auto" || name == kernels->name) return *kernels;
    names.emplace_back(kernels->name);
  }
  throw DeviceError(concat("This CPU has no kernels named ", quote(name), ". Use one of ", join(names), "."));
}

std::unique_ptr<Backend> open(const DeviceOptions& options) { return std::make_unique<CpuBackend>(options); }

}  // namespace trelliq::cpu
