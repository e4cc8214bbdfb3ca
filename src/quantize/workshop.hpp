#pragma once

#include <functional>
#include <memory>

#include "backends/backend.hpp"
#include "quantize/meter.hpp"

namespace trelliq::quantize {

/// The device, the host's threads and the meter, for one thread to use.
class Workshop {
 public:
  /// `threads` of 0 takes the usable cores.
  Workshop(const Backend& device, int threads, Meter& work_meter);

  void multiply(const DenseProduct& product) const;
  /// a @ b.
  [[nodiscard]] Grid product(const Operand& a, const Operand& b) const;
  [[nodiscard]] Algebra& algebra() const { return *algebra_; }

  /// Calls body(index) for each index below `count`, on all the threads. It must not use this workshop.
  template <class Body>
  void for_each(int count, const Body& body) const {
    algebra_->pool().for_each(count, [&](int index, int /*thread*/) { body(index); });
  }
  /// Likewise for many small jobs, each of which gets a workshop of one thread. Fewer run at once if memory is short:
  /// a job holds about `bytes_each` of the host's.
  void share_out(int count, std::int64_t bytes_each, const std::function<void(int index, Workshop& own)>& body) const;

  const Backend& backend;
  Meter& meter;

 private:
  std::unique_ptr<Algebra> algebra_;
};

}  // namespace trelliq::quantize
