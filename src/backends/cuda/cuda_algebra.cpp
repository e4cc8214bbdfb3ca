#include "backends/cuda/cuda_algebra.hpp"

#include <algorithm>

#include "backends/cpu/cpu_algebra.hpp"
#include "backends/cpu/cpu_backend.hpp"
#include "backends/cuda/algebra_launch.hpp"

namespace trelliq::cuda {
namespace {

/// Products go to the device in cubes of this side, which bounds its memory.
constexpr int kCubeSide = 4096;
/// For each of the host's threads, so that as many one-thread algebras take no more than one with them all.
constexpr std::int64_t kHistoryBytes = 192 * kMiB;
constexpr const char* kQuantizing = "quantizing";

/// Whether a product has enough arithmetic to pay for its transfers and their latency.
bool is_worth_sending(const DenseProduct& product) {
  const double rows = product.out.rows;
  const double columns = product.out.columns;
  const double depth = product.a.columns();
  return rows * columns * depth >= std::max(0x1p24, 40 * (rows * columns + (rows + columns) * depth));
}

/// Memory that grows to the most that was asked of it, and then loses its contents.
template <class Memory, Memory (*kAllocate)(std::int64_t)>
class Growing {
 public:
  template <class T>
  T* hold(std::int64_t count) {
    if (const auto bytes = count * std::int64_t{sizeof(T)}; bytes > bytes_) {
      memory_.reset();
      bytes_ = 0;
      memory_ = kAllocate(bytes);
      bytes_ = bytes;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  Memory memory_;
  std::int64_t bytes_ = 0;
};

struct Ferry {
  Growing<PinnedMemory, allocate_pinned> host;
  Growing<DeviceMemory, allocate> device;
};

class CudaAlgebra final : public cpu::CpuAlgebra {
 public:
  CudaAlgebra(const Gpu& gpu, int threads)
      : CpuAlgebra(cpu::choose_kernels("auto"), threads), gpu_(gpu), stream_(make_stream()) {}

 private:
  template <class T>
  void copy(T* to, const T* from, std::int64_t count) {
    check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream_.get()), kQuantizing);
  }

  void wait() { check(cudaStreamSynchronize(stream_.get()), kQuantizing); }

  const float* send(ConstGridView from, Ferry& ferry) {
    const std::int64_t count = std::int64_t{from.rows} * from.columns;
    const GridView staged = {ferry.host.hold<float>(count), from.rows, from.columns, from.columns};
    pool().for_each(from.rows, [&](int row, int) { std::ranges::copy(from[row], staged[row].begin()); });
    auto* sent = ferry.device.hold<float>(count);
    copy(sent, staged.data, count);
    return sent;
  }

  void multiply_square(const DenseProduct& product, Range down, Range across) {
    const std::int64_t count = std::int64_t{down.count} * across.count;
    auto* sums = out_.device.hold<float>(count);
    for (int first = 0; first < product.a.columns(); first += kCubeSide) {
      const Range terms = {first, std::min(kCubeSide, product.a.columns() - first)};
      const DenseOperand a = {send(product.a.block(down, terms).stored, a_), down.count, product.a.turned};
      const DenseOperand b = {send(product.b.block(terms, across).stored, b_), across.count, !product.b.turned};
      launch_dense_product(a, b, terms.count, first > 0, sums, stream_.get());
      wait();
    }
    const GridView fetched = {out_.host.hold<float>(count), down.count, across.count, across.count};
    copy(fetched.data, sums, count);
    wait();
    const GridView out = product.out.block(down, across);
    pool().for_each(out.rows, [&](int row, int) {
      for (int column = 0; column < out.columns; ++column) out[row][column] += product.scale * fetched[row][column];
    });
  }

  void run(const DenseProduct& product) override {
    if (!is_worth_sending(product)) return CpuAlgebra::run(product);
    const DeviceScope scope(gpu_.index);
    for (int row = 0; row < product.out.rows; row += kCubeSide) {
      for (int column = 0; column < product.out.columns && (!product.lower || column <= row); column += kCubeSide) {
        multiply_square(product, {row, std::min(kCubeSide, product.out.rows - row)},
                        {column, std::min(kCubeSide, product.out.columns - column)});
      }
    }
  }

  void run_search(int half_bits, std::span<const float> targets, std::span<std::uint16_t> states) override {
    const DeviceScope scope(gpu_.index);
    const auto rings = static_cast<int>(targets.size() / exl3::kRing);
    const std::int64_t history = search_history_bytes(half_bits);
    const auto blocks = static_cast<int>(
        std::min<std::int64_t>({rings, gpu_.multiprocessors, pool().threads() * kHistoryBytes / history}));
    const SearchJob job = {half_bits, rings, send({targets.data(), rings, exl3::kRing, exl3::kRing}, a_),
                           out_.device.hold<std::uint16_t>(std::ssize(states)),
                           history_.hold<std::byte>(blocks * history)};
    launch_search(job, blocks, stream_.get());
    copy(states.data(), job.states, std::ssize(states));
    wait();
  }

  const Gpu& gpu_;
  Stream stream_;
  Ferry a_;
  Ferry b_;
  Ferry out_;
  Growing<DeviceMemory, allocate> history_;
};

}  // namespace

std::unique_ptr<Algebra> make_algebra(const Gpu& gpu, int threads) {
  const DeviceScope scope(gpu.index);
  return std::make_unique<CudaAlgebra>(gpu, threads);
}

}  // namespace trelliq::cuda
