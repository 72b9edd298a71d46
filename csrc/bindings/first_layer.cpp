#include "common/first_layer.h"

#include "bindings/batch_norm.h"

namespace dcf {
namespace {

FirstConvolution describe(const Array& x, const Array& filters) {
  MapShape shape = shape_of("x", x);
  const int64_t in_channels = shape.channels;
  require(in_channels <= 4, "x", "must have 1 to 4 channels");
  require(filters.shape.size() == 4 && filters.shape[0] > 0 && filters.shape[1] == in_channels, "filters",
          "must be (channels, x's channels, size, size)");
  const int64_t size = filters.shape[2];
  require((size == 3 || size == 5) && filters.shape[3] == size, "filters", "must be 3x3 or 5x5");
  shape.channels = filters.shape[0];
  return {shape, static_cast<int>(in_channels), static_cast<int>(size), x.dense<float>("x", x.size()),
          filters.dense<float>("filters", filters.size())};
}

FirstLayer describe(const Array& x, const Array& filters, const Array& moments,
                    const NormalisationArrays& norm, const std::string& pool, DType dtype) {
  const FirstConvolution conv = describe(x, filters);
  const int taps = conv.taps();
  const PatchMoments patches{moments.dense_or_null<double>("moments", (1 + taps) * taps), taps};
  return {conv, patches, checked(norm, conv.shape.channels), pool_named(pool), dtype};
}

void statistics(py::handle queue, const Array& x, const Array& filters, const Array& moments,
                const StatisticsArrays& arrays) {
  const FirstConvolution conv = describe(x, filters);
  double* patches = moments.dense<double>("moments", (1 + conv.taps()) * conv.taps());
  const Statistics results = checked(arrays, conv.shape.channels);
  launch_kernel("first_layer_statistics", queue,
                [&](auto& on) { first_layer_statistics(conv, patches, results, on); });
}

void forward(py::handle queue, const Array& x, const Array& filters, const Array& moments,
             const NormalisationArrays& norm, const std::string& pool, const Array& out) {
  const FirstLayer op = describe(x, filters, moments, norm, pool, out.dtype);
  void* target = checked_map("out", out, op.dtype, op.conv.shape.pooled(op.pool));
  launch_kernel("first_layer_forward", queue, [&](auto& on) { first_layer_forward(op, target, on); });
}

void backward(py::handle queue, const Array& x, const Array& filters, const Array& moments,
              const NormalisationArrays& norm, const std::string& pool, const Array& grad_out,
              const Array& grad_filters, const Array& grad_weight, const Array& grad_bias,
              const Array& grad_x) {
  const FirstLayer op = describe(x, filters, moments, norm, pool, grad_out.dtype);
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
