#include "cpu/runtime.h"

#include "bindings/module.h"

namespace dcf {

static const Binding binding([](py::module_& module) {
  module.def("thread_count", thread_count);
  module.def("set_thread_count", set_thread_count);
  module.def("instruction_sets", instruction_sets);
});

}  // namespace dcf
