// Converting and evaluating.
#pragma once

#include <nanobind/nanobind.h>

namespace trelliq::python {

void bind_quantizing(nanobind::module_& module);

}  // namespace trelliq::python
