#include "quantize/workshop.hpp"

#include <algorithm>
#include <future>
#include <vector>

#include "core/host_memory.hpp"
#include "core/math.hpp"

namespace trelliq::quantize {

Workshop::Workshop(const Backend& device, int threads, Meter& work_meter)
    : backend(device), meter(work_meter), algebra_(device.make_algebra(threads > 0 ? threads : usable_cores())) {}

void Workshop::multiply(const DenseProduct& product) const {
  meter.pulse();
  algebra_->multiply(product);
}

Grid Workshop::product(const Operand& a, const Operand& b) const {
  Grid out(a.rows(), b.columns());
  multiply({out, a, b});
  return out;
}

void Workshop::share_out(int count, std::int64_t bytes_each, const std::function<void(int, Workshop&)>& body) const {
  std::atomic<int> next = 0;
  const auto take_jobs = [&] {
    try {
      Workshop own(backend, 1, meter);
      for (int index = next++; index < count; index = next++) body(index, own);
    } catch (...) {
      next = count;
      throw;
    }
  };
  // What a GPU's algebra of one thread may come to hold there. Half of each memory is left for all else.
  constexpr std::int64_t kDeviceBytesEach = 384 * kMiB;
  const auto at_once = std::min<std::int64_t>({count, algebra_->pool().threads(), free_host_memory() / (2 * bytes_each),
                                               backend.free_memory() / (2 * kDeviceBytesEach)});
  // This thread takes no job, so that it can go on reporting.
  std::vector<std::future<void>> helpers(std::max<std::int64_t>(at_once, 1));
  for (std::future<void>& helper : helpers) helper = std::async(std::launch::async, take_jobs);
  for (std::future<void>& helper : helpers) {
    while (helper.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) meter.pulse();
    helper.get();
  }
}

}  // namespace trelliq::quantize
