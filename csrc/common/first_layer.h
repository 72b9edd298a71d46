// out = pool(relu(batch_norm(conv(x)))) for 1 to 4 input channels, without storing conv(x).
//
// A patch is the `taps` inputs under the filter, zero padding included, ordered like a filter's weights.
// The convolution's batch statistics follow from the patches' mean and covariance.
#pragma once

#include "common/batch_norm.h"

namespace dcf {

struct FirstConvolution {
  MapShape shape;        // of conv(x)
  int in_channels;       // 1 to 4
  int size;              // 3 or 5
  const float* x;        // (batch, in_channels, height, width), contiguous
  const float* filters;  // (channels, in_channels, size, size), contiguous

  DCF_INLINE int taps() const { return in_channels * size * size; }
};

// The patches' mean, then the rows of their (biased) covariance: (1 + taps, taps) values.
struct PatchMoments {
  const double* values;  // null when batch norm uses its running statistics
  int taps;

  DCF_INLINE double mean(int tap) const { return values[tap]; }
  DCF_INLINE double covariance_times(int tap, const float* filter) const {
    double sum = 0;
    for (int other = 0; other < taps; ++other) sum += values[(1 + tap) * taps + other] * filter[other];
    return sum;
  }
};

struct FirstLayer {
  FirstConvolution conv;
  PatchMoments moments;
  Normalisation norm;
  Pool pool;
  DType dtype;  // of out and grad_out; float32 on the CPU
};

struct FirstLayerGradients {
  const void* grad_out;
  float *grad_filters, *grad_weight, *grad_bias;
  float* grad_x;  // null when it is not wanted
};

void first_layer_statistics(const FirstConvolution& conv, double* moments, const Statistics& statistics,
                            const Queue& queue);
void first_layer_forward(const FirstLayer& op, void* out, const Queue& queue);
void first_layer_backward(const FirstLayer& op, const FirstLayerGradients& gradients, const Queue& queue);

// Kernels subtract this from an input channel, padding included: raw decibels have a large mean.
DCF_INLINE float input_centre(const FirstLayer& op, int in_channel) {
  const int area = op.conv.size * op.conv.size;
  return op.moments.values ? static_cast<float>(op.moments.mean(in_channel * area + area / 2)) : 0.0f;
}

// What to add to the convolution of the centred input to get conv(x) - mean.
DCF_INLINE float centred_offset(const FirstLayer& op, int64_t channel) {
  if (!op.moments.values) return -op.norm.mean[channel];
  const int taps = op.conv.taps(), area = op.conv.size * op.conv.size;
  double offset = 0;
  for (int tap = 0; tap < taps; ++tap) {
    offset += op.conv.filters[channel * taps + tap] * (input_centre(op, tap / area) - op.moments.mean(tap));
  }
  return static_cast<float>(offset);
}

// With g the gradient at batch norm's output and p the centred patch, `sums` holds the sum of g p for each
// tap and then the sum of g. Writes the channel's gradients for taps first_tap, first_tap + step, ...
DCF_INLINE void finish_gradients(const FirstLayer& op, const FirstLayerGradients& gradients, int64_t channel,
                                 const double* sums, int first_tap = 0, int step = 1) {
  const int taps = op.conv.taps(), area = op.conv.size * op.conv.size;
  const float* filter = op.conv.filters + channel * taps;
  const double inverse_std = op.norm.inverse_std(channel), grad_bias = sums[taps];
  double grad_weight = grad_bias * centred_offset(op, channel);
  for (int tap = 0; tap < taps; ++tap) grad_weight += filter[tap] * sums[tap];
  grad_weight *= inverse_std;
  if (first_tap == 0) {
    gradients.grad_weight[channel] = static_cast<float>(grad_weight);
    gradients.grad_bias[channel] = static_cast<float>(grad_bias);
  }
  for (int tap = first_tap; tap < taps; tap += step) {
    double sum = sums[tap];
    if (op.moments.values) {
      sum -= grad_bias * (op.moments.mean(tap) - input_centre(op, tap / area));
      sum -= grad_weight * inverse_std * op.moments.covariance_times(tap, filter);
    }
    gradients.grad_filters[channel * taps + tap] = static_cast<float>(op.norm.scale(channel) * sum);
  }
}

}  // namespace dcf
