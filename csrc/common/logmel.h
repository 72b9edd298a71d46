// Framing, window, FFT, power, filter bank and logarithm in one pass, and the gradient of all that.
#pragma once

#include <cmath>

#include "common/fft.h"

namespace dcf {

constexpr int kMaxFftSize = 16384;

// As numpy.pad names them; `constant` is zeros.
enum class PadMode { constant, reflect, edge, wrap, symmetric };

// A filter is the dot product of weights[offset, offset + count) and inputs [first, first + count).
struct alignas(16) Band {
  int32_t first, count, offset;
};

// For the CUDA kernels every field of a band is a multiple of 4, so zero weights may reach up to 3 places
// past the last input. For the CPU kernels bands are tight, and a whole vector can be read at any weight.
struct FilterBank {
  const Band* bands;  // null without a filter bank
  const float* weights;
  int size, weight_count;
};

// scale * log2(clamp(x + offset, floor, ceiling)) + bias.
struct Logarithm {
  bool enabled;
  float scale, floor, offset, ceiling, bias;
  float at_floor;  // the result at the floor, rounded once, so that silence is exactly -100 dB
};

// What Kaldi does within each frame, before the window.
struct Preparation {
  bool enabled;
  bool removes_dc;
  float preemphasis;

  // A frame's first sample stands in for the one before it.
  template <class V>
  DCF_INLINE V apply(V sample, V previous, float mean) const {
    return (sample - mean) - preemphasis * (previous - mean);
  }

  // What to subtract from each sample of a frame that has this sum.
  DCF_INLINE float mean(float sum, int count) const { return removes_dc ? sum / count : 0.0f; }

  // A sample's gradient, from those of the prepared frame: its own, the next one's (zero after the last),
  // and their `mean`. The first sample takes preemphasis * own more off.
  template <class V>
  DCF_INLINE V adjoint(V own, V next, float mean) const {
    return own - preemphasis * next - (1 - preemphasis) * mean;
  }
};

// What stays the same from call to call. The tables are in the memory of the device that runs the kernel.
struct LogMelPlan {
  int n_fft;
  int64_t hop;
  int64_t padding;  // left plus right; only counts frames
  PadMode pad_mode;
  const float* window;             // n_fft values
  const Complex<float>* twiddles;  // exp(-2 pi i k / n_fft), k in [0, n_fft)
  float power;                     // of the magnitude; 0 keeps the complex bins, as (re, im) pairs
  FilterBank filters;              // a band of bins for each mel
  FilterBank transposed;           // a band of mels for each bin
  Logarithm log;
  int frame_length;  // the samples of a frame: n_fft, or with a preparation fewer, followed by zeros
  Preparation preparation;

  DCF_INLINE int bins() const { return n_fft / 2 + 1; }
  DCF_INLINE bool is_complex() const { return power == 0; }
  // Floats per frame of output.
  DCF_INLINE int width() const { return filters.bands ? filters.size : bins() * (is_complex() ? 2 : 1); }
};

// (clips, frames, width) floats. Strides count elements.
struct FeatureView {
  float* data;
  int64_t clip_stride, frame_stride, value_stride;

  DCF_INLINE float* frame(int64_t clip, int64_t index) const {
    return data + clip * clip_stride + index * frame_stride;
  }
};

struct LogMel : LogMelPlan {
  const void* waveform;
  DType dtype;  // float32, float64, or int16 (divided by 32768)
  int64_t clips, samples, clip_stride, sample_stride;
  const int64_t* lengths;  // each clip's own samples, or null. Frames past a clip's own are silent.
  int64_t start;           // the sample at which frame 0 starts: negative where it lies in the left padding
  int64_t frames;

  DCF_INLINE int64_t length_of(int64_t clip) const {
    if (!lengths) return samples;
    return lengths[clip] < 0 ? 0 : lengths[clip] > samples ? samples : lengths[clip];
  }

  DCF_INLINE int64_t frames_in(int64_t length) const {
    if (!lengths) return frames;
    const int64_t spare = length + padding - frame_length, count = spare < 0 ? 0 : 1 + spare / hop;
    return count < frames ? count : frames;
  }
};

constexpr float kInt16Scale = 1.0f / 32768;

// After how many samples the padding of a clip repeats, for the modes that repeat.
DCF_INLINE int64_t padding_period(int64_t length, PadMode mode) {
  if (mode == PadMode::wrap || length == 1) return length;
  return mode == PadMode::reflect ? 2 * length - 2 : 2 * length;
}

// The sample that `position` reads, however far outside the clip it lies, or -1 for a zero.
DCF_INLINE int64_t padded_index(int64_t position, int64_t length, PadMode mode) {
  if (position >= 0 && position < length) return position;
  if (mode == PadMode::constant || length == 0) return -1;
  if (mode == PadMode::edge) return position < 0 ? 0 : length - 1;
  const int64_t period = padding_period(length, mode);
  if (position < -period || position >= period) position %= period;  // only clips shorter than the padding
  if (position < 0) position += period;
  return position < length ? position : period - position - (mode == PadMode::symmetric);
}

// The sample at any position of a padded clip.
DCF_INLINE float padded_sample(const LogMel& op, int64_t clip, int64_t position, int64_t length) {
  const int64_t index = padded_index(position, length, op.pad_mode);
  if (index < 0) return 0;
  const int64_t at = clip * op.clip_stride + index * op.sample_stride;
  if (op.dtype == DType::float32) return static_cast<const float*>(op.waveform)[at];
  if (op.dtype == DType::int16) return static_cast<const int16_t*>(op.waveform)[at] * kInt16Scale;
  return static_cast<float>(static_cast<const double*>(op.waveform)[at]);
}

// The functions that differ between a float and a vector. cpu/vector_math.h has the vector's.
template <class V>
struct Math;

template <>
struct Math<float> {
  static DCF_INLINE float all(float value) { return value; }
  static DCF_INLINE float sqrt(float x) { return sqrtf(x); }
  static DCF_INLINE float pow(float x, float exponent) { return powf(x, exponent); }
  static DCF_INLINE float log2(float x) {
#ifdef __CUDA_ARCH__
    return __log2f(x);
#else
    return log2f(x);
#endif
  }
};

// |X|^power from |X|^2.
template <class V>
DCF_INLINE V raised(V squared, float power) {
  if (power == 2) return squared;
  return power == 1 ? Math<V>::sqrt(squared) : Math<V>::pow(squared, power / 2);
}

// The gradient of |X|^power is X times this. It is zero at X = 0, as in PyTorch.
template <class V>
DCF_INLINE V raised_slope(V squared, float power) {
  if (power == 2) return Math<V>::all(2);
  return squared == 0 ? V{} : raised(squared, power) * power / squared;
}

// The comparisons let NaN through.
template <class V>
DCF_INLINE V compressed(V x, const Logarithm& log) {
  if (!log.enabled) return x;
  x += log.offset;
  x = x > log.ceiling ? Math<V>::all(log.ceiling) : x;
  return x <= log.floor ? Math<V>::all(log.at_floor) : Math<V>::log2(x) * log.scale + log.bias;
}

template <class V>
DCF_INLINE V compressed_slope(V x, const Logarithm& log) {
  if (!log.enabled) return Math<V>::all(1);
  x += log.offset;
  return (x < log.floor) | (x > log.ceiling) ? V{} : log.scale * 1.44269504089f / x;
}

// False if a frame is known to hold NaN or infinity. The CUDA kernels never wait to find out.
bool logmel_forward(const LogMel& op, const FeatureView& out, const Queue& queue);

// Fills grad_waveform, which is contiguous: (clips, samples).
void logmel_backward(const LogMel& op, const FeatureView& grad_out, float* grad_waveform, const Queue& queue);

}  // namespace dcf
