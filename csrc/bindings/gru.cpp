#include "common/gru.h"

#include "bindings/module.h"

namespace dcf {
namespace {

// `states` is (batch, steps, directions, width).
Gru describe(const Array& weights, const Array& states) {
  require(states.shape.size() == 4 && states.size() > 0, "the states", "must have four axes, none empty");
  const int64_t directions = states.shape[2], width = states.shape[3];
  require(directions <= 2 && gru_takes_width(width), "the states",
          "have too many directions or another width");
  const float* values = weights.dense<float>("weights", directions * kGruGates * width * width);
  return {states.shape[0], states.shape[1], int(directions), int(width), values};
}

void forward(py::handle queue, const Array& inputs, const Array& weights, const Array& bias, const Array& out,
             const Array& kept) {
  const Gru op = describe(weights, out);
  const float* products = inputs.dense<float>("inputs", kGruGates * out.size());
  const float* offsets = bias.dense<float>("bias", op.directions * kGruGates * op.width);
  float* states = out.dense<float>("out", out.size());
  float* steps = kept.dense_or_null<float>("kept", GruStep<float>::kValues * out.size());
  launch_kernel("gru_forward", queue,
                [&](auto& on) { gru_forward(op, products, offsets, states, steps, on); });
}

void backward(py::handle queue, const Array& weights, const Array& kept, const Array& grad_out,
              const Array& grad_inputs, const Array& grad_states) {
  const Gru op = describe(weights, grad_out);
  const int64_t count = grad_out.size();
  const float* steps = kept.dense<float>("kept", GruStep<float>::kValues * count);
  const float* upstream = grad_out.dense<float>("grad_out", count);
  float* of_inputs = grad_inputs.dense<float>("grad_inputs", kGruGates * count);
  float* of_states = grad_states.dense<float>("grad_states", kGruGates * count);
  launch_kernel("gru_backward", queue,
                [&](auto& on) { gru_backward(op, steps, upstream, of_inputs, of_states, on); });
}

const Binding binding([](py::module_& module) {
  module.def("gru_takes_width", gru_takes_width);
  module.def("gru_forward", forward);
  module.def("gru_backward", backward);
});

}  // namespace
}  // namespace dcf
