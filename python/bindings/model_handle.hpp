// Weights whose lifetime Python controls, apart from any one engine's.
#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

#include "engine_handle.hpp"
#include "gil.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::python {

/// The weights are freed when this and all their engines are closed. Call the methods with the GIL held.
class ModelHandle {
 public:
  explicit ModelHandle(Model model) : model_(std::make_unique<Model>(std::move(model))) {}
  ModelHandle(ModelHandle&&) noexcept = default;
  ~ModelHandle() { close(); }

  /// Another engine, with a cache of its own.
  [[nodiscard]] EngineHandle start(const CacheOptions& cache, const EngineOptions& options) const {
    if (!model_) throw Error("The model is closed. Load it again.");
    if (getpid() != process_) throw Error("A model can't be used after a fork. Load it in the child process.");
    const Model model = *model_;
    const ReleasedGil gil;
    return EngineHandle(Engine(model, Cache(model, cache), options));
  }

  void close() {
    if (!model_) return;
    const Model* last = model_.release();
    if (getpid() != process_) return;  // Its threads exist only in the parent, so joining them would never return.
    const ReleasedGil gil;
    delete last;
  }

 private:
  std::unique_ptr<Model> model_;
  pid_t process_ = getpid();
};

}  // namespace trelliq::python
