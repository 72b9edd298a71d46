// Batch-norm, ReLU and pooling algebra. `V` is a float on the GPU and a vector of channels on the CPU.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace dcf {

// 2x2 with stride 2; an odd last row or column is dropped.
enum class Pool { none, average, max };

// A channels-last map.
struct MapShape {
  int64_t batch, height, width, channels;

  DCF_INLINE int64_t pixels() const { return batch * height * width; }
  DCF_INLINE MapShape pooled(Pool pool) const {
    return pool == Pool::none ? *this : MapShape{batch, height / 2, width / 2, channels};
  }
};

// Per-channel values to normalise with: the batch's moments in training, the running ones otherwise.
struct Normalisation {
  const float *mean, *variance, *weight, *bias;
  float eps;

  DCF_INLINE float inverse_std(int64_t channel) const { return 1.0f / sqrtf(variance[channel] + eps); }
  DCF_INLINE float scale(int64_t channel) const { return weight[channel] * inverse_std(channel); }
};

// Where a statistics pass leaves its results.
struct Statistics {
  float *mean, *variance;                  // of the batch; the variance is the biased one
  float *running_mean, *running_variance;  // updated in place, unless null
  int64_t* batches_tracked;                // incremented, unless null
  float momentum;

  DCF_INLINE void record(int64_t channel, double batch_mean, double batch_variance, double count) const {
    if (batch_variance < 0) batch_variance = 0;
    mean[channel] = static_cast<float>(batch_mean);
    variance[channel] = static_cast<float>(batch_variance);
    if (batches_tracked && channel == 0) ++*batches_tracked;
    if (!running_mean) return;
    const double kept = 1.0 - momentum, unbiased = batch_variance * count / (count - 1);
    running_mean[channel] = static_cast<float>(kept * running_mean[channel] + momentum * batch_mean);
    running_variance[channel] = static_cast<float>(kept * running_variance[channel] + momentum * unbiased);
  }
};

// Like torch's, these let NaN through, so that it reaches the loss scaler.
template <class V>
DCF_INLINE V relu(V value) {
  return value < V{} ? V{} : value;
}

template <class V>
DCF_INLINE V larger(V a, V b) {
  const V most = b > a ? b : a;
  return b != b ? b : most;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
DCF_INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DCF_INLINE float relu(float value) { return larger(value, 0.0f); }
#endif

template <class V>
DCF_INLINE V relu_gradient(V activation, V gradient) {
  return activation <= V{} ? V{} : gradient;
}

// A window's values are in row-major order.
template <class V>
DCF_INLINE V pool_window(Pool pool, const V (&window)[4]) {
  if (pool == Pool::average) return ((window[0] + window[1]) + (window[2] + window[3])) * 0.25f;
  return larger(larger(window[0], window[1]), larger(window[2], window[3]));
}

// Shares a pooled value's gradient among its window. Of equal maxima the first takes it, as in torch.
template <class V>
DCF_INLINE void unpool_gradient(Pool pool, const V (&window)[4], V gradient, V (&shares)[4]) {
  if (pool == Pool::average) {
    shares[0] = shares[1] = shares[2] = shares[3] = gradient * 0.25f;
    return;
  }
  const V most = pool_window(Pool::max, window);
  DCF_UNROLL
  for (int i = 0; i < 3; ++i) {
    shares[i] = window[i] == most ? gradient : V{};
    gradient = window[i] == most ? V{} : gradient;
  }
  shares[3] = gradient;
}

// With g the gradient at batch norm's output, its input's is scale * g + slope * (y - mean) + offset.
// The last two terms are the path through the batch's own mean and variance.
struct MomentGradient {
  float slope = 0, offset = 0;

  MomentGradient() = default;
  DCF_INLINE MomentGradient(const Normalisation& norm, int64_t channel, float grad_weight, float grad_bias,
                            int64_t count) {
    const float share = -norm.scale(channel) / static_cast<float>(count);
    slope = share * grad_weight * norm.inverse_std(channel);
    offset = share * grad_bias;
  }
};

}  // namespace dcf
