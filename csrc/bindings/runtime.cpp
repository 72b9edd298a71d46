#include "cpu/runtime.h"

#include "bindings/module.h"
#include "cpu/workers.h"

namespace dcf {

static const Binding binding([](py::module_& module) {
  module.def("thread_count", worker_count);
  module.def("has_openmp", has_openmp);
  module.def("set_thread_count", set_thread_count);
  module.def("instruction_sets", instruction_sets);
});

}  // namespace dcf
