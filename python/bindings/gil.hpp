// Waiting without the GIL, and still hearing Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

namespace trelliq::python {

/// How long a wait may go without looking for signals.
inline constexpr std::chrono::milliseconds kSignalInterval{50};

/// Lets other Python threads run for as long as it lives.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { acquire(); }

  /// Calls `body` with the GIL. Call it on the thread that made this object.
  template <class Body>
  void holding(const Body& body) {
    acquire();
    try {
      body();
    } catch (const std::exception&) {
      thread_ = PyEval_SaveThread();
      throw;
    }
    thread_ = PyEval_SaveThread();
  }

  /// Runs Python's signal handlers, and throws what they raise.
  void check_signals() {
    holding([] {
      if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    });
  }

 private:
  void acquire() noexcept {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // At exit CPython ends a daemon thread here by unwinding it, which would abort the process on reaching a
      // destructor. Park the thread instead.
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

  PyThreadState* thread_;
};

}  // namespace trelliq::python
