#include "cuda/conv_tensor_core.h"

#include "bindings/batch_norm.h"

namespace dcf {
namespace {

TensorCoreConv describe(const Array& x, const Array& filters, bool mirrored = false) {
  require(x.dtype == DType::float16 || x.dtype == DType::bfloat16, "x", "must be float16 or bfloat16");
  const auto& sizes = filters.shape;
  require(sizes.size() == 4 && filters.size() > 0 && sizes[0] % kConvChannelStep == 0 &&
              sizes[1] % kConvChannelStep == 0 && sizes[2] == 3 && sizes[3] == 3,
          "filters", "must be (out, in, 3, 3), with out and in multiples of 64");
  MapShape shape = shape_of("x", x);
  require(shape.pixels() <= INT32_MAX / 2, "x", "has too many pixels");
  const int64_t in_channels = shape.channels = sizes[mirrored ? 0 : 1];
  const void* data = checked_map("x", x, x.dtype, shape);
  shape.channels = sizes[mirrored ? 1 : 0];
  return {shape, in_channels, x.dtype, data};
}

bool available(py::handle queue) {
  bool result = false;
  launch_kernel("has_tensor_core_conv", queue, [&](auto& on) { result = has_tensor_core_conv(on); });
  return result;
}

void convolve(py::handle queue, const Array& x, const Array& weights, bool mirrored, const Array& y,
              const std::optional<StatisticsArrays>& arrays) {
  const TensorCoreConv conv = describe(x, weights, mirrored);
  const Filters filters{weights.dense<float>("filters", weights.size()), mirrored};
  void* target = checked_map("y", y, conv.dtype, conv.shape);
  const Statistics statistics = arrays ? checked(*arrays, conv.shape.channels) : Statistics{};
  launch_kernel("conv_tensor_core", queue, [&](auto& on) {
    conv_tensor_core(conv, filters, target, arrays ? &statistics : nullptr, on);
  });
}

void infer(py::handle queue, const Array& x, const Array& weights, const NormalisationArrays& arrays,
           bool relu, const std::string& pool_name, const Array& out) {
  const TensorCoreConv conv = describe(x, weights);
  const Filters filters{weights.dense<float>("filters", weights.size()), false};
  const Normalisation norm = checked(arrays, conv.shape.channels);
  const Pool pool = pool_named(pool_name);
  void* target = checked_map("out", out, conv.dtype, conv.shape.pooled(pool));
  launch_kernel("conv_bn_relu_pool", queue,
                [&](auto& on) { conv_bn_relu_pool(conv, filters, norm, relu, pool, target, on); });
}

void filter_gradient(py::handle queue, const Array& x, const Array& grad_y, const Array& grad_filters) {
  const TensorCoreConv conv = describe(x, grad_filters);
  const void* upstream = checked_map("grad_y", grad_y, conv.dtype, conv.shape);
  float* target = grad_filters.dense<float>("grad_filters", grad_filters.size());
  launch_kernel("conv_filter_gradient", queue,
                [&](auto& on) { conv_filter_gradient(conv, upstream, target, on); });
}

const Binding binding([](py::module_& module) {
  module.def("has_tensor_core_conv", available);
  module.def("conv_tensor_core", convolve);
  module.def("conv_bn_relu_pool", infer);
  module.def("conv_filter_gradient", filter_gradient);
});

}  // namespace
}  // namespace dcf
