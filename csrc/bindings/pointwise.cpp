#include "cpu/pointwise.h"

#include "bindings/module.h"

namespace dcf {
namespace {

float* map_of(const Array& map, const char* name, const Array& x, int64_t channels) {
  return static_cast<float*>(map.map(name, DType::float32, {x.shape[0], channels, x.shape[2], x.shape[3]}));
}

Pointwise checked(const Array& x, const Array& filters) {
  require(x.shape.size() == 4 && filters.shape.size() == 4, "x or filters", "has the wrong axes");
  const int64_t inputs = x.shape[1], outputs = filters.shape[0];
  require(x.size() > 0 && inputs % kPointwiseChannelStep == 0 && outputs % kPointwiseChannelStep == 0,
          "x or filters", "is empty or has a number of channels that the kernel does not take");
  return {map_of(x, "x", x, inputs), filters.dense<float>("filters", outputs * inputs), x.size() / inputs,
          inputs, outputs};
}

void forward(py::handle queue, const Array& x, const Array& filters, const Array& y) {
  const Pointwise op = checked(x, filters);
  float* out = map_of(y, "y", x, op.out_channels);
  launch_kernel("pointwise_forward", queue, [&](auto&) { pointwise_forward(op, out); });
}

void backward(py::handle queue, const Array& x, const Array& filters, const Array& grad_y,
              const Array& grad_x, const Array& grad_filters) {
  const Pointwise op = checked(x, filters);
  const float* given = map_of(grad_y, "grad_y", x, op.out_channels);
  float* of_x = grad_x.given ? map_of(grad_x, "grad_x", x, op.in_channels) : nullptr;
  float* of_filters = grad_filters.dense_or_null<float>("grad_filters", filters.size());
  launch_kernel("pointwise_backward", queue, [&](auto&) { pointwise_backward(op, given, of_x, of_filters); });
}

const Binding binding([](py::module_& module) {
  module.def("pointwise_forward", forward);
  module.def("pointwise_backward", backward);
});

}  // namespace
}  // namespace dcf
