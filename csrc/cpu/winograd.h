// Size-keeping 3x3 and 5x5 convolutions that compute their input as they read it, and finish their output
// as they write it.
#pragma once

#include <variant>

#include "common/bn_relu_pool.h"
#include "common/first_layer.h"

namespace dcf {

struct PlainInput {
  MapShape shape;
  const float* x;
};

struct WinogradConvolution {
  std::variant<PlainInput, BnReluPool, FirstLayer> input;  // a map, or the unit whose output it is
  MapShape shape;                                          // of the output
  int64_t in_channels;
  int size;
  const float* filters;  // (channels, in_channels, size, size)
  bool are_filters_channels_last;
};

struct WinogradGradients {
  float* grad_filters;  // laid out like the filters; null when it is not wanted
  float* grad_input;    // null when it is not wanted, or when the input is a first layer
  // Those of the input's unit, as far as it has them.
  float *input_grad_filters, *input_grad_weight, *input_grad_bias;
};

// Writes y, and its statistics unless they are null.
void winograd_forward(const WinogradConvolution& conv, float* y, const Statistics* statistics,
                      const Queue& queue);
// Writes the output of `unit`, whose y is this convolution and is not stored.
void winograd_inference(const WinogradConvolution& conv, const BnReluPool& unit, float* out,
                        const Queue& queue);
// Takes the gradient of `unit`'s output. Those of its weight and bias are computed too, unless `are_known`.
void winograd_backward(const WinogradConvolution& conv, const BnReluPool& unit,
                       const BnReluPoolGradients& given, bool are_known, const WinogradGradients& gradients,
                       const Queue& queue);

}  // namespace dcf
