#include "cuda/device_info.h"

#include "bindings/module.h"

namespace dcf {

static const Binding binding([](py::module_& module) { module.def("device_problem", device_problem); });

}  // namespace dcf
