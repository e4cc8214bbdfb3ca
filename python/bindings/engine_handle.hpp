// An engine whose lifetime Python controls.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <utility>

#include "gil.hpp"
#include "trelliq/trelliq.hpp"

namespace trelliq::python {

/// Owns an engine, and through it a model and a cache. close() frees them however many Python objects, such as
/// tracebacks, still refer to the handle. Call the methods with the GIL held.
class EngineHandle {
 public:
  explicit EngineHandle(Engine engine) : shared_(std::make_shared<Shared>(std::move(engine))) {}
  EngineHandle(EngineHandle&&) noexcept = default;
  ~EngineHandle() { close(); }

  /// Returns `work(engine, while_waiting)`, run without the GIL. `while_waiting` throws on Ctrl-C or close().
  template <typename Work>
  auto run(const Work& work) const {
    if (!shared_) throw Error("The model is closed. Load it again.");
    if (forked()) throw Error("A model can't be used after a fork. Load it in the child process.");
    auto borrowed = shared_;
    ReleasedGil gil;
    // Declared after `gil`, so that the last owner stops the engine without blocking other Python threads.
    const auto shared = std::move(borrowed);
    return work(shared->engine, [&] {
      if (shared->closed) throw Error("The model was closed while it was working.");
      gil.check_signals();
    });
  }

  void close() {
    if (!shared_) return;
    auto last = std::move(shared_);
    if (forked()) {
      // The engine's threads exist only in the parent, so joining them here would never return.
      new std::shared_ptr<Shared>(std::move(last));
      return;
    }
    last->closed = true;
    const ReleasedGil gil;
    last.reset();
  }

 private:
  struct Shared {
    explicit Shared(Engine started) : engine(std::move(started)) {}
    Engine engine;
    std::atomic<bool> closed = false;
  };

  [[nodiscard]] bool forked() const { return getpid() != process_; }

  std::shared_ptr<Shared> shared_;
  pid_t process_ = getpid();
};

}  // namespace trelliq::python
