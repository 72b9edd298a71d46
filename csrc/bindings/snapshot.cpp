#include "cpu/snapshot.h"

#include "bindings/module.h"

namespace dcf {
namespace {

// A function that tells whether `table` still holds the bits that it holds now. The caller keeps it alive.
py::cpp_function watch(const Array& table) {
  require(table.dtype == DType::float32 && table.shape.size() == 2 &&
              (table.strides[1] == 1 || table.shape[1] <= 1),
          "table", "must be a float32 matrix with contiguous rows");
  Snapshot snapshot(static_cast<const float*>(table.data), table.shape[0], table.shape[1], table.strides[0]);
  return py::cpp_function([snapshot = std::move(snapshot)] { return snapshot.is_current(); });
}

const Binding binding([](py::module_& module) { module.def("snapshot", watch); });

}  // namespace
}  // namespace dcf
