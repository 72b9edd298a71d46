#include "common/first_layer.h"

#include "bindings/units.h"

namespace dcf {
namespace {

void statistics(py::handle queue, const Array& x, const Array& filters, const Array& moments,
                const StatisticsArrays& arrays) {
  const FirstConvolution conv = describe_first_convolution(x, filters);
  double* patches = moments.dense<double>("moments", (1 + conv.taps()) * conv.taps());
  const Statistics results = checked(arrays, conv.shape.channels);
  launch_kernel("first_layer_statistics", queue,
                [&](auto& on) { first_layer_statistics(conv, patches, results, on); });
}

void forward(py::handle queue, const Array& x, const Array& filters, const Array& moments,
             const NormalisationArrays& norm, const std::string& pool, const Array& out) {
  const FirstLayer op = describe_first_layer(x, filters, moments, norm, pool, out.dtype);
  void* target = checked_map("out", out, op.dtype, op.conv.shape.pooled(op.pool));
  launch_kernel("first_layer_forward", queue, [&](auto& on) { first_layer_forward(op, target, on); });
}

void backward(py::handle queue, const Array& x, const Array& filters, const Array& moments,
              const NormalisationArrays& norm, const std::string& pool, const Array& grad_out,
              const Array& grad_filters, const Array& grad_weight, const Array& grad_bias,
              const Array& grad_x) {
  const FirstLayer op = describe_first_layer(x, filters, moments, norm, pool, grad_out.dtype);
  const MapShape& shape = op.conv.shape;
  const FirstLayerGradients gradients{checked_map("grad_out", grad_out, op.dtype, shape.pooled(op.pool)),
                                      grad_filters.dense<float>("grad_filters", filters.size()),
                                      grad_weight.dense<float>("grad_weight", shape.channels),
                                      grad_bias.dense<float>("grad_bias", shape.channels),
                                      grad_x.dense_or_null<float>("grad_x", x.size())};
  launch_kernel("first_layer_backward", queue, [&](auto& on) { first_layer_backward(op, gradients, on); });
}

const Binding binding([](py::module_& module) {
  module.def("first_layer_statistics", statistics);
  module.def("first_layer_forward", forward);
  module.def("first_layer_backward", backward);
});

}  // namespace
}  // namespace dcf
