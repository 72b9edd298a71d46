// out = pool(relu(batch_norm(y) + residual)) on channels-last maps.
#pragma once

#include <utility>

#include "common/batch_norm.h"

namespace dcf {

struct BnReluPool {
  MapShape shape;  // of y
  DType dtype;     // of every map; float32 on the CPU
  const void* y;
  Normalisation norm;
  bool relu;
  Pool pool;  // none when there is a residual
};

struct BnReluPoolGradients {
  const void* grad_out;
  const void* out;        // only with a residual: it tells where ReLU let values through
  bool batch_statistics;  // whether the mean and variance came from y
  void *grad_y, *grad_residual;
  float *grad_weight, *grad_bias;
};

// What is left once the residual's gradient is written: that is also the one at batch norm's output.
inline std::pair<BnReluPool, BnReluPoolGradients> before_residual(BnReluPool op,
                                                                  BnReluPoolGradients gradients) {
  op.relu = false;
  gradients.grad_out = gradients.grad_residual;
  gradients.out = nullptr;
  return {op, gradients};
}

void bn_statistics(const MapShape& shape, DType dtype, const void* y, const Statistics& statistics,
                   const Queue& queue);
void bn_relu_pool_forward(const BnReluPool& op, const void* residual, void* out, const Queue& queue);
void bn_relu_pool_backward(const BnReluPool& op, const BnReluPoolGradients& gradients, const Queue& queue);

}  // namespace dcf
