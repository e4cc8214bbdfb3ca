#pragma once

#include <nanobind/nanobind.h>

namespace trelliq::python {

/// Requests, their settings and their events.
void bind_requests(nanobind::module_& module);

}  // namespace trelliq::python
