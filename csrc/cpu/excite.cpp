// A squeeze-and-excite gate: two small layers over each image's mean. Their weights are read in place.
#include "cpu/matmul.h"
#include "cpu/pointwise.h"
#include "cpu/stage.h"

namespace dcf {
namespace {

// Calls body(index, channel, lanes) for each vector of a (batch, channels) matrix.
template <class Body>
void for_each_value(int64_t batch, int64_t channels, const Body& body) {
  for (int64_t image = 0; image < batch; ++image)
    for_each_vector(channels,
                    [&](int64_t channel, int lanes) { body(image * channels + channel, channel, lanes); });
}

// Adds the bias, if there is one, and writes the activation's values and slopes.
void activate(int64_t batch, int64_t channels, const float* bias, Nonlinearity activation, float* values,
              float* slopes) {
  for_each_value(batch, channels, [&](int64_t index, int64_t channel, int lanes) {
    const Vec sum = load_first(values + index, lanes) + (bias ? load_first(bias + channel, lanes) : Vec{});
    const auto [value, slope] = activated(activation.curve, activation.leak, sum);
    store_first(values + index, value, lanes), store_first(slopes + index, slope, lanes);
  });
}

// Takes `gradient` back through one layer. It is overwritten.
void differentiate(const Multiplier& multiply, int64_t batch, int64_t inputs, int64_t outputs, const float* x,
                   const float* weights, const float* slopes, float* gradient, float* grad_x,
                   float* grad_weights, float* grad_bias) {
  std::fill_n(grad_bias, outputs, 0.0f);
  for (int64_t image = 0; image < batch; ++image) {
    for (int64_t i = 0; i < outputs; ++i)
      grad_bias[i] += gradient[image * outputs + i] *= slopes[image * outputs + i];
  }
  const Matrix given(gradient, outputs);
  multiply({given, Matrix(weights, inputs), Matrix(grad_x, inputs), batch, outputs, inputs});
  multiply({given.transposed(), Matrix(x, inputs), Matrix(grad_weights, inputs), outputs, batch, inputs});
}

// The parts of an Excite's `kept`.
struct Kept {
  float *hidden, *hidden_slopes, *gate_slopes;

  explicit Kept(const Excite& op)
      : hidden(op.kept),
        hidden_slopes(hidden + op.batch * op.width),
        gate_slopes(hidden_slopes + op.batch * op.width) {}
};

}  // namespace

void excite_forward(const Excite& op, float* gate) {
  const Kept kept(op);
  pointwise_forward({op.means, op.weights[0], op.batch, op.channels, op.width}, kept.hidden);
  activate(op.batch, op.width, op.biases[0], op.activations[0], kept.hidden, kept.hidden_slopes);
  pointwise_forward({kept.hidden, op.weights[1], op.batch, op.width, op.channels}, gate);
  activate(op.batch, op.channels, op.biases[1], op.activations[1], gate, kept.gate_slopes);
}

void excite_backward(const Excite& op, const float* grad_gate, const ExciteGradients& gradients,
                     const Queue& queue) {
  const Kept kept(op);
  const Multiplier multiply(queue);
  std::vector<float> outer(grad_gate, grad_gate + op.batch * op.channels), inner(op.batch * op.width);
  differentiate(multiply, op.batch, op.width, op.channels, kept.hidden, op.weights[1], kept.gate_slopes,
                outer.data(), inner.data(), gradients.weights[1], gradients.biases[1]);
  differentiate(multiply, op.batch, op.channels, op.width, op.means, op.weights[0], kept.hidden_slopes,
                inner.data(), gradients.means, gradients.weights[0], gradients.biases[0]);
}

}  // namespace dcf
