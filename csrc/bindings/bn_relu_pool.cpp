#include "common/bn_relu_pool.h"

#include "bindings/units.h"

namespace dcf {
namespace {

void statistics(py::handle queue, const Array& y, const StatisticsArrays& arrays) {
  const MapShape shape = shape_of("y", y);
  const void* data = checked_map("y", y, y.dtype, shape);
  const Statistics results = checked(arrays, shape.channels);
  launch_kernel("bn_statistics", queue, [&](auto& on) { bn_statistics(shape, y.dtype, data, results, on); });
}

void forward(py::handle queue, const Array& y, const NormalisationArrays& norm, bool relu,
             const std::string& pool, const Array& residual, const Array& out) {
  const BnReluPool op = describe_unit(y, norm, relu, pool);
  require(!residual.given || op.pool == Pool::none, "a residual", "cannot be combined with pooling");
  const void* added = residual.given ? checked_map("residual", residual, op.dtype, op.shape) : nullptr;
  void* target = checked_map("out", out, op.dtype, op.shape.pooled(op.pool));
  launch_kernel("bn_relu_pool_forward", queue,
                [&](auto& on) { bn_relu_pool_forward(op, added, target, on); });
}

void backward(py::handle queue, const Array& y, const NormalisationArrays& norm, bool relu,
              const std::string& pool, bool batch_statistics, const Array& grad_out, const Array& out,
              const Array& grad_y, const Array& grad_residual, const Array& grad_weight,
              const Array& grad_bias) {
  const BnReluPool op = describe_unit(y, norm, relu, pool);
  require(out.given == grad_residual.given, "out and grad_residual", "go together");
  require(!out.given || op.pool == Pool::none, "a residual", "cannot be combined with pooling");
  const BnReluPoolGradients gradients{
      checked_map("grad_out", grad_out, op.dtype, op.shape.pooled(op.pool)),
      out.given ? checked_map("out", out, op.dtype, op.shape) : nullptr,
      batch_statistics,
      checked_map("grad_y", grad_y, op.dtype, op.shape),
      out.given ? checked_map("grad_residual", grad_residual, op.dtype, op.shape) : nullptr,
      grad_weight.dense<float>("grad_weight", op.shape.channels),
      grad_bias.dense<float>("grad_bias", op.shape.channels)};
  launch_kernel("bn_relu_pool_backward", queue, [&](auto& on) { bn_relu_pool_backward(op, gradients, on); });
}

const Binding binding([](py::module_& module) {
  module.def("bn_statistics", statistics);
  module.def("bn_relu_pool_forward", forward);
  module.def("bn_relu_pool_backward", backward);
});

}  // namespace
}  // namespace dcf
