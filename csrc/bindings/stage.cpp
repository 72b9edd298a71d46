#include "common/stage.h"

#include <array>

#include "bindings/batch_norm.h"

namespace dcf {
namespace {

// (norm or None, activation)
using FinishArrays = std::tuple<std::optional<NormalisationArrays>, NamedNonlinearity>;
// (is depthwise, stride down, stride across, padding above, padding on the left, groups)
using Geometry = std::array<int64_t, 6>;
// The gradients of (mean, variance, weight, bias).
using GradientArrays = std::optional<std::array<Array, 4>>;

float* map_of(const char* name, const Array& map, const MapShape& shape) {
  return static_cast<float*>(checked_map(name, map, DType::float32, shape));
}

float* map_or_null(const char* name, const Array& map, const MapShape& shape) {
  return map.given ? map_of(name, map, shape) : nullptr;
}

Finish checked_finish(const FinishArrays& arrays, int64_t channels) {
  const auto& [norm, activation] = arrays;
  return {norm ? std::optional(checked(*norm, channels)) : std::nullopt, checked(activation)};
}

NormalisationGradients checked_gradients(const GradientArrays& arrays, int64_t channels) {
  if (!arrays) return {};
  const auto vector = [&](int index) { return (*arrays)[index].dense<float>("a norm's gradient", channels); };
  return {vector(0), vector(1), vector(2), vector(3)};
}

Stage describe(const Geometry& geometry, const Array& x, const Array& expansion, const FinishArrays& before,
               const Array& gate, const Array& filters, const Array& y) {
  const auto [is_depthwise, down, across, top, left, groups] = geometry;
  Stage op{.input = shape_of("x", x), .output = shape_of("y", y), .groups = groups};
  op.x = map_of("x", x, op.input);
  op.x_channels = op.input.channels;
  if (expansion.given) {
    require(is_depthwise, "an expansion", "needs a depthwise convolution");
    op.input.channels = op.output.channels;
    op.expansion = expansion.dense<float>("expansion", op.input.channels * op.x_channels);
  }
  require(filters.shape.size() == 4 && groups > 0 && filters.shape[0] == op.output.channels &&
              filters.shape[0] % groups == 0 && filters.shape[1] * groups == op.input.channels &&
              filters.size() > 0 && op.input.batch == op.output.batch,
          "filters", "do not fit x and y");
  op.filters = filters.dense<float>("filters", filters.size());
  op.down = {filters.shape[2], down, top}, op.across = {filters.shape[3], across, left};
  require(down > 0 && across > 0 && top >= 0 && left >= 0, "stride or padding", "is out of range");
  op.before = checked_finish(before, op.input.channels);
  op.gate = gate.dense_or_null<float>("gate", op.input.batch * op.input.channels);
  if (is_depthwise) {
    const int64_t size = op.down.size;
    require(groups == op.input.channels && groups == op.output.channels && (size == 3 || size == 5) &&
                op.across.size == size && down <= 2 && across <= 2 && !op.gate,
            "a depthwise convolution", "must be 3x3 or 5x5, with strides of 1 or 2 and no gate");
  } else {
    require(op.is_pixelwise() || (!op.gate && !op.before.norm && op.before.activation.curve == Curve::none),
            "a convolution over patches", "takes its input as it is");
  }
  return op;
}

void forward(py::handle queue, const Geometry& geometry, const Array& x, const Array& expansion,
             const FinishArrays& before, const Array& gate, const Array& filters, const Array& y,
             const std::optional<StatisticsArrays>& statistics, const FinishArrays& after,
             const Array& residual, const Array& means) {
  const Stage op = describe(geometry, x, expansion, before, gate, filters, y);
  const int64_t channels = op.output.channels;
  const StageResults results{map_of("y", y, op.output),
                             statistics ? std::optional(checked(*statistics, channels)) : std::nullopt,
                             checked_finish(after, channels), map_or_null("residual", residual, op.output),
                             means.dense_or_null<float>("means", op.output.batch * channels)};
  if (geometry[0])
    return launch_kernel("depthwise_forward", queue, [&](auto&) { depthwise_forward(op, results); });
  launch_kernel("conv_patches_forward", queue, [&](auto& on) { conv_patches_forward(op, results, on); });
}

// `moments` is y, its mean, and the gradients of its mean and variance.
void backward(py::handle queue, const Geometry& geometry, const Array& x, const FinishArrays& before,
              const Array& gate, const Array& filters, const Array& grad_y, const GradientArrays& moments,
              const Array& grad_x, const GradientArrays& grad_before, const Array& grad_gate,
              const Array& grad_filters) {
  const Stage op = describe(geometry, x, Array{}, before, gate, filters, grad_y);
  require(grad_x.given || !(grad_before || grad_gate.given), "grad_x",
          "is needed for the norm's and the gate's");
  require(op.gate || !grad_gate.given, "grad_gate", "needs a gate");
  StageGradients gradients{.grad_y = map_of("grad_y", grad_y, op.output)};
  if (moments) {
    gradients.y = map_of("y", (*moments)[0], op.output);
    gradients.mean = (*moments)[1].dense<float>("mean", op.output.channels);
    gradients.grad_mean = (*moments)[2].dense<float>("grad_mean", op.output.channels);
    gradients.grad_variance = (*moments)[3].dense<float>("grad_variance", op.output.channels);
  }
  gradients.grad_x = map_or_null("grad_x", grad_x, op.input);
  gradients.grad_filters = grad_filters.dense_or_null<float>("grad_filters", filters.size());
  gradients.grad_gate = grad_gate.dense_or_null<float>("grad_gate", gate.size());
  gradients.before = checked_gradients(grad_before, op.input.channels);
  if (geometry[0])
    return launch_kernel("depthwise_backward", queue, [&](auto&) { depthwise_backward(op, gradients); });
  launch_kernel("conv_patches_backward", queue, [&](auto& on) { conv_patches_backward(op, gradients, on); });
}

void squeeze(py::handle queue, const Array& y, const FinishArrays& arrays, const Array& means) {
  const MapShape shape = shape_of("y", y);
  const Finish finish = checked_finish(arrays, shape.channels);
  const float* values = map_of("y", y, shape);
  float* target = means.dense<float>("means", shape.batch * shape.channels);
  launch_kernel("squeeze_forward", queue, [&](auto&) { squeeze_forward(shape, values, finish, target); });
}

void unsqueeze(py::handle queue, const Array& y, const FinishArrays& arrays, const Array& grad_means,
               const Array& onto, const Array& grad_y, const GradientArrays& grad_norm) {
  const MapShape shape = shape_of("y", y);
  const Finish finish = checked_finish(arrays, shape.channels);
  const float *values = map_of("y", y, shape), *added = map_or_null("onto", onto, shape);
  const float* given = grad_means.dense<float>("grad_means", shape.batch * shape.channels);
  float* target = map_of("grad_y", grad_y, shape);
  const NormalisationGradients gradients = checked_gradients(grad_norm, shape.channels);
  launch_kernel("squeeze_backward", queue,
                [&](auto&) { squeeze_backward(shape, values, finish, given, added, target, gradients); });
}

// For each of the two layers: (weight, bias or None, activation).
using ExciteLayers = std::array<std::tuple<Array, Array, NamedNonlinearity>, 2>;

Excite describe_excite(const Array& means, const ExciteLayers& layers, const Array& kept) {
  const Array& first = std::get<0>(layers[0]);
  require(means.shape.size() == 2 && means.size() > 0 && first.shape.size() == 4 && first.size() > 0,
          "means or weights", "are empty or have the wrong axes");
  Excite op{.batch = means.shape[0], .channels = means.shape[1], .width = first.shape[0]};
  op.means = means.dense<float>("means", means.size());
  op.kept = kept.dense<float>("kept", op.batch * (2 * op.width + op.channels));
  for (int index : {0, 1}) {
    const auto& [weight, bias, activation] = layers[index];
    op.weights[index] = weight.dense<float>("weight", op.channels * op.width);
    op.biases[index] = bias.dense_or_null<float>("bias", index ? op.channels : op.width);
    op.activations[index] = checked(activation, Curve::hardsigmoid);
  }
  return op;
}

void excite(py::handle queue, const Array& means, const ExciteLayers& layers, const Array& kept,
            const Array& gate) {
  const Excite op = describe_excite(means, layers, kept);
  float* target = gate.dense<float>("gate", means.size());
  launch_kernel("excite_forward", queue, [&](auto&) { excite_forward(op, target); });
}

// `results` are the gradients of the means, and of each layer's weight and bias.
void unexcite(py::handle queue, const Array& means, const ExciteLayers& layers, const Array& kept,
              const Array& grad_gate, const std::array<Array, 5>& results) {
  const Excite op = describe_excite(means, layers, kept);
  const float* given = grad_gate.dense<float>("grad_gate", means.size());
  const auto result = [&](int index, int64_t size) {
    return results[index].dense<float>("a gradient", size);
  };
  const int64_t weights = op.channels * op.width;
  const ExciteGradients gradients{result(0, means.size()),
                                  {result(1, weights), result(3, weights)},
                                  {result(2, op.width), result(4, op.channels)}};
  launch_kernel("excite_backward", queue, [&](auto& on) { excite_backward(op, given, gradients, on); });
}

const Binding binding([](py::module_& module) {
  module.def("stage_forward", forward);
  module.def("stage_backward", backward);
  module.def("excite_forward", excite);
  module.def("excite_backward", unexcite);
  module.def("squeeze_forward", squeeze);
  module.def("squeeze_backward", unsqueeze);
});

}  // namespace
}  // namespace dcf
