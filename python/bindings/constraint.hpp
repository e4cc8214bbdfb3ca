// A Python function as a Constraint.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "trelliq/trelliq.hpp"

namespace trelliq::python {

/// Calls function(kept, added): how many tokens of the reply are as they were at the last call, and those after them.
/// That returns Restriction's fields, the lists as their bytes; or None if it has failed, and then keeps the exception
/// itself, so that no Python object reaches the engine's thread.
class PythonConstraint {
 public:
  explicit PythonConstraint(nanobind::object function)
      : function_(new nanobind::object(std::move(function)), [](nanobind::object* held) {
          const nanobind::gil_scoped_acquire gil;
          delete held;
        }) {}

  Restriction operator()(std::span<const TokenId> reply) {
    const auto changed = std::ranges::mismatch(reply, seen_).in1;
    const std::vector added(changed, reply.end());
    seen_.assign(reply.begin(), reply.end());
    const nanobind::gil_scoped_acquire gil;
    try {
      const nanobind::object result = (*function_)(changed - reply.begin(), added);
      if (!result.is_none()) {
        return {items<std::uint32_t>(result[0]), items<TokenBias>(result[1]), nanobind::cast<bool>(result[2])};
      }
    } catch (const nanobind::python_error& error) {
      throw Error(error.what());
    }
    throw Error("The request's constraint failed.");
  }

 private:
  template <class T>
  static std::vector<T> items(const nanobind::object& object) {
    const auto bytes = nanobind::cast<nanobind::bytes>(object);
    std::vector<T> result(bytes.size() / sizeof(T));
    if (!result.empty()) std::memcpy(static_cast<void*>(result.data()), bytes.data(), result.size() * sizeof(T));
    return result;
  }

  std::shared_ptr<nanobind::object> function_;
  std::vector<TokenId> seen_;
};

}  // namespace trelliq::python
