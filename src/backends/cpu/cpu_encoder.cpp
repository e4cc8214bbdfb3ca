#include "backends/cpu/cpu_encoder.hpp"

#include <utility>

#include "backends/cpu/operations.hpp"
#include "trelliq/error.hpp"

namespace trelliq::cpu {
namespace {

/// Runs a tower's operations one after another, each on all the patches.
class CpuEncoder final : public Encoder {
 public:
  CpuEncoder(LoadedProgram tower, int max_patches)
      : Encoder(max_patches), tower_(std::move(tower)), work_(tower_, max_patches) {}

 private:
  void run(const Picture& picture, float* out, const std::function<void()>& check) override {
    work_.begin(picture, out);
    for (const Op& op : work_.program.passes.front().ops) {
      if (check) check();
      std::visit([this](const auto& operation) { dispatch(operation); }, op);
    }
  }

  template <class Operation>
  void dispatch(const Operation& operation) {
    if constexpr (TextOnly<Operation>) {
      throw Error("A tower has an operation of a language model.");
    } else {
      cpu::run(work_, operation);
    }
  }

  LoadedProgram tower_;
  PictureWorkspace work_;
};

}  // namespace

std::int64_t encoding_bytes(const Program& tower, int max_patches, int threads) {
  return WorkLayout(tower, max_patches, threads).bytes + max_patches * std::int64_t{sizeof(Row)};
}

std::unique_ptr<Encoder> make_encoder(LoadedProgram tower, int max_patches) {
  return std::make_unique<CpuEncoder>(std::move(tower), max_patches);
}

}  // namespace trelliq::cpu
