// A convolution that does its neighbours' elementwise work while the values are in cache.
//
// In training it applies the batch norm, activation and gate before it as it reads, and gathers its own
// statistics as it writes. In inference it applies its own batch norm and activation as it writes.
#pragma once

#include "common/bn_activation.h"

namespace dcf {

struct Stage {
  struct Axis {
    int64_t size, stride, padding;  // the padding before; that after follows from the output's shape
  };

  MapShape input, output;
  Axis down, across;
  int64_t groups;
  const float* x;
  const float* filters;    // (out_channels, in_channels / groups, down.size, across.size)
  const float* expansion;  // or null: the 1x1 filters that make a depthwise convolution's input from x
  int64_t x_channels;
  Finish before;
  const float* gate;  // (batch, in_channels) or null

  int64_t taps() const { return down.size * across.size; }
  bool is_pixelwise() const {
    return taps() == 1 && groups == 1 && down.stride == 1 && across.stride == 1 && !down.padding &&
           !across.padding && input.pixels() == output.pixels();
  }
};

// With `statistics`, y is left as it is and the other fields are unused.
struct StageResults {
  float* y;
  std::optional<Statistics> statistics;
  Finish after;
  const float* residual;
  float* means;  // (batch, out_channels) or null: the finished output's mean over each image
};

struct StageGradients {
  const float* grad_y;
  const float *y, *mean, *grad_mean, *grad_variance;  // all null, unless y's statistics have gradients
  float *grad_x, *grad_filters, *grad_gate;           // each may be null; the gate's needs x's
  NormalisationGradients before;                      // null unless x's is wanted
};

// 3x3 or 5x5 with strides of 1 or 2, and no gate. Only the forward pass takes an expansion.
void depthwise_forward(const Stage& op, const StageResults& results);
void depthwise_backward(const Stage& op, const StageGradients& gradients);

// Any size, stride and groups. Only a pixelwise convolution takes a gate or anything `before`.
void conv_patches_forward(const Stage& op, const StageResults& results, const Queue& queue);
void conv_patches_backward(const Stage& op, const StageGradients& gradients, const Queue& queue);

// The mean of the finished y over each image, for a squeeze-and-excite gate.
void squeeze_forward(const MapShape& shape, const float* y, const Finish& finish, float* means);
// Writes `onto` plus the gradient of y through the means.
void squeeze_backward(const MapShape& shape, const float* y, const Finish& finish, const float* grad_means,
                      const float* onto, float* grad_y, const NormalisationGradients& gradients);

// gate = activation(layer(activation(layer(means)))), from `channels` to `width` and back.
struct Excite {
  int64_t batch, channels, width;
  const float* means;
  const float *weights[2], *biases[2];  // a bias may be null
  Nonlinearity activations[2];
  float* kept;  // batch * (2 * width + channels) values that the forward pass leaves for the backward
};

struct ExciteGradients {
  float *means, *weights[2], *biases[2];
};

void excite_forward(const Excite& op, float* gate);
void excite_backward(const Excite& op, const float* grad_gate, const ExciteGradients& gradients,
                     const Queue& queue);

}  // namespace dcf
