// For the CPU kernels that come in float and in double.
#pragma once

#include "bindings/module.h"

namespace dcf {

// Calls body(T{}), where T is the element type of `array`.
template <class Body>
auto in_precision_of(const Array& array, const Body& body) {
  return array.dtype == DType::float64 ? body(double{}) : body(float{});
}

// launch_kernel, for a kernel that returns something.
template <class Kernel>
auto launch_for_result(const char* name, const Kernel& kernel) {
  decltype(kernel()) result{};
  launch_kernel(name, py::none(), [&](auto&) { result = kernel(); });
  return result;
}

}  // namespace dcf
