#include "cpu/conv_matmul.h"

#include <array>

#include "bindings/module.h"

namespace dcf {
namespace {

using Pair = std::array<int64_t, 2>;

float* map_of(const Array& map, const char* name, const MapShape& shape) {
  return static_cast<float*>(
      map.map(name, DType::float32, {shape.batch, shape.channels, shape.height, shape.width}));
}

ConvMatmul checked(const Array& x, const Array& filters, Pair stride, Pair padding) {
  require(x.shape.size() == 4 && filters.shape.size() == 4 && x.size() > 0 && filters.size() > 0,
          "x or filters", "is empty or has the wrong axes");
  const auto axis = [&](int index) {
    const ConvMatmul::Axis found{filters.shape[2 + index], stride[index], padding[index]};
    require(found.stride > 0 && found.padding >= 0 && x.shape[2 + index] + 2 * found.padding >= found.size,
            "stride or padding", "does not fit x and the filters");
    return found;
  };
  const auto length = [](int64_t size, const ConvMatmul::Axis& axis) {
    return (size + 2 * axis.padding - axis.size) / axis.stride + 1;
  };
  ConvMatmul op{.down = axis(0), .across = axis(1)};
  op.input = {.batch = x.shape[0], .height = x.shape[2], .width = x.shape[3], .channels = x.shape[1]};
  op.output = {.batch = x.shape[0],
               .height = length(x.shape[2], op.down),
               .width = length(x.shape[3], op.across),
               .channels = filters.shape[0]};
  op.x = map_of(x, "x", op.input);
  op.filters = static_cast<float*>(
      filters.map("filters", DType::float32, {filters.shape[0], x.shape[1], op.down.size, op.across.size}));
  return op;
}

void forward(py::handle queue, const Array& x, const Array& filters, Pair stride, Pair padding,
             const Array& y) {
  const ConvMatmul op = checked(x, filters, stride, padding);
  float* out = map_of(y, "y", op.output);
  launch_kernel("conv_matmul_forward", queue, [&](const Queue& on) { conv_matmul_forward(op, out, on); });
}

void backward(py::handle queue, const Array& x, const Array& filters, Pair stride, Pair padding,
              const Array& grad_y, const Array& grad_x, const Array& grad_filters) {
  const ConvMatmul op = checked(x, filters, stride, padding);
  const float* given = map_of(grad_y, "grad_y", op.output);
  float* of_x = grad_x.given ? map_of(grad_x, "grad_x", op.input) : nullptr;
  void* of_filters =
      grad_filters.given ? grad_filters.map("grad_filters", DType::float32, filters.shape) : nullptr;
  launch_kernel("conv_matmul_backward", queue, [&](const Queue& on) {
    conv_matmul_backward(op, given, of_x, static_cast<float*>(of_filters), on);
  });
}

const Binding binding([](py::module_& module) {
  module.def("conv_matmul_forward", forward);
  module.def("conv_matmul_backward", backward);
});

}  // namespace
}  // namespace dcf
