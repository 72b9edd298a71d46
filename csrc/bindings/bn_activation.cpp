#include "common/bn_activation.h"

#include "bindings/batch_norm.h"

namespace dcf {
namespace {

void run(py::handle queue, const Array& y, const NormalisationArrays& norm,
         const NamedNonlinearity& activation, const Array& grad_out, const Array& out) {
  const MapShape shape = shape_of("y", y);
  const BnActivation op{shape, y.dtype, checked_map("y", y, y.dtype, shape), checked(norm, shape.channels),
                        checked(activation)};
  const void* gradient = grad_out.given ? checked_map("grad_out", grad_out, y.dtype, shape) : nullptr;
  void* target = checked_map("out", out, y.dtype, shape);
  launch_kernel("bn_activation", queue, [&](auto& on) { bn_activation(op, gradient, target, on); });
}

const Binding binding([](py::module_& module) { module.def("bn_activation", run); });

}  // namespace
}  // namespace dcf
