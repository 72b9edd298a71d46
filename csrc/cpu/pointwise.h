// A 1x1 convolution of a small map. It reads the filters once and in place, where BLAS would repack them.
#pragma once

#include "common/portable.h"

namespace dcf {

constexpr int kPointwiseChannelStep = 64;  // the backward pass takes channels in multiples of this

struct Pointwise {
  const float* x;        // (pixels, in_channels)
  const float* filters;  // (out_channels, in_channels)
  int64_t pixels, in_channels, out_channels;
};

void pointwise_forward(const Pointwise& op, float* y);
// Either gradient may be null.
void pointwise_backward(const Pointwise& op, const float* grad_y, float* grad_x, float* grad_filters);

}  // namespace dcf
