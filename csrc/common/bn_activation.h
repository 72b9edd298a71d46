// out = activation(batch_norm(y)) on channels-last maps, for activations other than ReLU.
#pragma once

#include <optional>

#include "common/nonlinearity.h"

namespace dcf {

// What follows a convolution.
struct Finish {
  std::optional<Normalisation> norm;
  Nonlinearity activation;
};

// The gradients of a Normalisation's four vectors. The mean and variance count as inputs of their own.
struct NormalisationGradients {
  float *mean, *variance, *weight, *bias;
};

struct BnActivation {
  MapShape shape;
  DType dtype;  // of every map; float32 on the CPU
  const void* y;
  Normalisation norm;
  Nonlinearity activation;
};

// With `grad_out`, it writes the gradient at batch norm's output instead.
void bn_activation(const BnActivation& op, const void* grad_out, void* out, const Queue& queue);

}  // namespace dcf
