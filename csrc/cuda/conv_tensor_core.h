// 3x3 convolutions (stride 1, size-keeping zero padding) on Hopper's tensor cores.
// Maps are channels-last fp16 or bf16, with a multiple of 64 channels.
#pragma once

#include "common/batch_norm.h"

namespace dcf {

constexpr int kConvChannelStep = 64;

struct TensorCoreConv {
  MapShape shape;  // of the result
  int64_t in_channels;
  DType dtype;
  const void* x;
};

// Contiguous (out, in, 3, 3). Mirrored filters run the other way: from a result's gradient to the input's.
struct Filters {
  const float* values;
  bool mirrored;
};

bool has_tensor_core_conv(const Queue& queue);

// y = conv(x), and y's batch statistics unless `statistics` is null.
void conv_tensor_core(const TensorCoreConv& conv, const Filters& filters, void* y,
                      const Statistics* statistics, const Queue& queue);

// out = pool(relu(batch_norm(conv(x)))), without storing conv(x).
void conv_bn_relu_pool(const TensorCoreConv& conv, const Filters& filters, const Normalisation& norm,
                       bool relu, Pool pool, void* out, const Queue& queue);

// The float32 (out, in, 3, 3) gradient of the filters.
void conv_filter_gradient(const TensorCoreConv& conv, const void* grad_y, float* grad_filters,
                          const Queue& queue);

}  // namespace dcf
