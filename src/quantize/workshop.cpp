#include "quantize/workshop.hpp"

namespace trelliq::quantize {

Workshop::Workshop(const Backend& device, int threads, Meter& work_meter)
    : backend(device),
      meter(work_meter),
      algebra_(device.make_algebra(threads > 0 ? threads : usable_cores())),
      helpers_(algebra_->pool().threads()) {}

void Workshop::multiply(const DenseProduct& product) const {
  meter.pulse();
  algebra_->multiply(product);
}

Grid Workshop::product(const Operand& a, const Operand& b) const {
  Grid out(a.rows(), b.columns());
  multiply({out, a, b});
  return out;
}

void Workshop::share_out(int count, const std::function<void(int, Workshop&)>& body) {
  algebra_->pool().for_each(count, [&](int index, int thread) {
    if (!helpers_[thread]) helpers_[thread] = std::make_unique<Workshop>(backend, 1, meter);
    body(index, *helpers_[thread]);
  });
}

}  // namespace trelliq::quantize
