#include "cpu/snapshot.h"

#include "bindings/module.h"

namespace dcf {
namespace {

// A function that tells whether `table` still holds the bits that it holds now. The caller keeps it alive.
py::cpp_function watch(const Array& table) {
  Snapshot snapshot(table.dense<float>("table", table.size()), table.size());
  return py::cpp_function([snapshot = std::move(snapshot)]() mutable { return snapshot.is_current(); });
}

const Binding binding([](py::module_& module) { module.def("snapshot", watch); });

}  // namespace
}  // namespace dcf
