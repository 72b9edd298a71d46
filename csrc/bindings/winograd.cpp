#include "cpu/winograd.h"

#include "bindings/units.h"

namespace dcf {
namespace {

// `input` is (x,), (y, norm, pool) for a unit's output, or (x, filters, moments, norm, pool) for a first
// layer's.
WinogradConvolution describe(const py::tuple& input, const Array& filters) {
  require(input.size() == 1 || input.size() == 3 || input.size() == 5, "input", "must have 1, 3 or 5 items");
  WinogradConvolution conv{};
  const Array x = input[0].cast<Array>();
  require(x.dtype == DType::float32, "input", "must be float32");
  if (input.size() == 1) {
    conv.shape = shape_of("x", x);
    conv.input = PlainInput{conv.shape, static_cast<float*>(checked_map("x", x, x.dtype, conv.shape))};
  } else if (input.size() == 3) {
    const BnReluPool unit =
        describe_unit(x, input[1].cast<NormalisationArrays>(), true, input[2].cast<std::string>());
    conv.shape = unit.shape.pooled(unit.pool);
    conv.input = unit;
  } else {
    const FirstLayer layer =
        describe_first_layer(x, input[1].cast<Array>(), input[2].cast<Array>(),
                             input[3].cast<NormalisationArrays>(), input[4].cast<std::string>(), x.dtype);
    conv.shape = layer.conv.shape.pooled(layer.pool);
    conv.input = layer;
  }
  require(conv.shape.pixels() > 0, "input", "is empty after pooling");
  conv.in_channels = conv.shape.channels;
  conv.size = filter_size(filters, conv.in_channels);
  conv.shape.channels = filters.shape[0];
  conv.are_filters_channels_last = !filters.is_contiguous();
  require(filters.dtype == DType::float32 && (filters.is_contiguous() || filters.is_channels_last()),
          "filters", "must be float32, and contiguous or channels-last");
  conv.filters = static_cast<float*>(filters.data);
  return conv;
}

float* floats(const char* name, const Array& map, const MapShape& shape) {
  return static_cast<float*>(checked_map(name, map, DType::float32, shape));
}

void forward(py::handle queue, const py::tuple& input, const Array& filters, const Array& y,
             const std::optional<StatisticsArrays>& arrays) {
  const WinogradConvolution conv = describe(input, filters);
  float* target = floats("y", y, conv.shape);
  const Statistics results = arrays ? checked(*arrays, conv.shape.channels) : Statistics{};
  launch_kernel("winograd_forward", queue,
                [&](auto& on) { winograd_forward(conv, target, arrays ? &results : nullptr, on); });
}

void inference(py::handle queue, const py::tuple& input, const Array& filters,
               const NormalisationArrays& norm, bool relu, const std::string& pool, const Array& out) {
  const WinogradConvolution conv = describe(input, filters);
  const BnReluPool unit{conv.shape, DType::float32,  nullptr, checked(norm, conv.shape.channels),
                        relu,       pool_named(pool)};
  float* target = floats("out", out, conv.shape.pooled(unit.pool));
  launch_kernel("winograd_inference", queue, [&](auto& on) { winograd_inference(conv, unit, target, on); });
}

// The gradients of a unit's (filters, weight, bias).
using UnitGradients = std::tuple<Array, Array, Array>;

void backward(py::handle queue, const py::tuple& input, const Array& filters, const Array& y,
              const NormalisationArrays& norm, bool relu, const std::string& pool, bool batch_statistics,
              const Array& grad_out, const UnitGradients& own, bool are_known, const Array& grad_input,
              const UnitGradients& of_input) {
  const WinogradConvolution conv = describe(input, filters);
  const MapShape& shape = conv.shape;
  const BnReluPool unit{shape, DType::float32,  floats("y", y, shape), checked(norm, shape.channels),
                        relu,  pool_named(pool)};
  const auto& [grad_filters, grad_weight, grad_bias] = own;
  const BnReluPoolGradients given{.grad_out = floats("grad_out", grad_out, shape.pooled(unit.pool)),
                                  .batch_statistics = batch_statistics,
                                  .grad_weight = grad_weight.dense<float>("grad_weight", shape.channels),
                                  .grad_bias = grad_bias.dense<float>("grad_bias", shape.channels)};
  require(
      !grad_filters.given ||
          (grad_filters.dtype == DType::float32 && grad_filters.shape == filters.shape &&
           (conv.are_filters_channels_last ? grad_filters.is_channels_last() : grad_filters.is_contiguous())),
      "grad_filters", "must be laid out like the filters");
  WinogradGradients gradients{static_cast<float*>(grad_filters.data)};
  if (grad_input.given) {
    gradients.grad_input =
        floats("grad_input", grad_input, {shape.batch, shape.height, shape.width, conv.in_channels});
  }
  if (!std::holds_alternative<PlainInput>(conv.input)) {
    gradients.input_grad_weight =
        std::get<1>(of_input).dense<float>("the input's grad_weight", conv.in_channels);
    gradients.input_grad_bias = std::get<2>(of_input).dense<float>("the input's grad_bias", conv.in_channels);
  }
  if (const auto* layer = std::get_if<FirstLayer>(&conv.input)) {
    gradients.input_grad_filters =
        std::get<0>(of_input).dense<float>("the input's grad_filters", conv.in_channels * layer->conv.taps());
  }
  launch_kernel("winograd_backward", queue,
                [&](auto& on) { winograd_backward(conv, unit, given, are_known, gradients, on); });
}

const Binding binding([](py::module_& module) {
  module.def("winograd_forward", forward);
  module.def("winograd_inference", inference);
  module.def("winograd_backward", backward);
});

}  // namespace
}  // namespace dcf
