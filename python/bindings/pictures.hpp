// Images and video.
#pragma once

#include <nanobind/nanobind.h>

#include "engine_handle.hpp"

namespace trelliq::python {

void bind_pictures(nanobind::module_& module);
/// The methods that take pictures.
void bind_encoding(nanobind::class_<EngineHandle>& handle);

}  // namespace trelliq::python
