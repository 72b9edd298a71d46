// A dense convolution of any size and stride, as one matrix product for each tap. Taps skip the padding.
#pragma once

#include "common/batch_norm.h"

namespace dcf {

struct ConvMatmul {
  struct Axis {
    int64_t size, stride, padding;
  };

  MapShape input, output;
  Axis down, across;
  const float* x;
  const float* filters;  // (out_channels, down.size, across.size, in_channels)
};

void conv_matmul_forward(const ConvMatmul& op, float* y, const Queue& queue);
// Either gradient may be null.
void conv_matmul_backward(const ConvMatmul& op, const float* grad_y, float* grad_x, float* grad_filters,
                          const Queue& queue);

}  // namespace dcf
