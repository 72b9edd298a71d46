// Batch norm, any activation and a gate, a few pixels at a time, for the convolutions on either side of them.
#pragma once

#include "common/bn_activation.h"
#include "cpu/patch.h"

namespace dcf {

// Half the work of Pack's exp, for a relative error of about 2e-7 near zero. It saturates at exp(80).
template <>
DCF_INLINE Vec decay(Vec x) {
  constexpr float kLimit = 80, kLog2e = 1.44269504f;
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
  constexpr float kRounder = (3 << 22) + 127;
#if defined(__AVX512F__) && DCF_LANES == 16
  x = _mm512_range_ps(x, broadcast(kLimit), 2);  // the lesser magnitude, with x's sign
#else
  x = x < kLimit ? x : broadcast(kLimit);
  x = x > -kLimit ? x : broadcast(-kLimit);
#endif
  const Vec shifted = kRounder - x * kLog2e, r = (kRounder - shifted) - x * kLog2e;
  const Vec rest = 0.24022120f + r * (0.055507133f + r * (0.0096755413f + r * 0.0013276472f));
  const Vec power = 1.00000007f + r * (0.69314697f + r * rest);
  return power * reinterpret_cast<Vec>(reinterpret_cast<IntVec>(shifted) << 23);
}

// Consecutive pixels of one image, and some of their channels. The first is at a whole vector.
struct Run {
  int64_t image, pixels, first_channel, channels;
};

// Memory that holds a run, from its first element on.
struct Pixels {
  float* data = nullptr;
  int64_t stride = 0, vector_stride = kLanes;

  Pixels() = default;
  Pixels(const void* data, int64_t stride, int64_t vector_stride = kLanes)
      : data(static_cast<float*>(const_cast<void*>(data))), stride(stride), vector_stride(vector_stride) {}

  DCF_INLINE float* at(int64_t pixel, int64_t vector = 0) const {
    return data + pixel * stride + vector * vector_stride;
  }
  // A copy that stays in registers: the compiler knows that no store changes it.
  DCF_INLINE Pixels local() const { return {data, stride, vector_stride}; }
  DCF_INLINE Pixels from(int64_t pixel) const { return {data ? at(pixel) : nullptr, stride, vector_stride}; }
};

// Loops take this many pixels of one vector of channels before they turn to the next vector.
inline constexpr int64_t kColumnPixels = 12;

// The processor's prefetcher does not follow that order. This fetches a line for each value that a loop
// takes, in the order of memory and some way ahead. It idles unless the pixels are dense.
class Lookahead {
 public:
  DCF_INLINE Lookahead(const Pixels& pixels, int64_t channels, int64_t first_pixel, int64_t vector,
                       int64_t column_pixels = kColumnPixels) {
    constexpr int64_t kNearest = 2048;
    const bool is_dense = pixels.data && pixels.stride == channels;
    const int64_t distance = std::max(column_pixels * channels, kNearest) + vector * column_pixels * kLanes;
    next_ = is_dense ? pixels.at(first_pixel) + distance : reinterpret_cast<const float*>(&kColumnPixels);
    step_ = is_dense ? kLanes : 0;
  }

  DCF_INLINE void fetch() { __builtin_prefetch(next_, 0, 2), next_ += step_; }

 private:
  const float* next_;
  int64_t step_;
};

// Zeroed, aligned working memory: `floats` for each of `parts`.
class Workspace {
 public:
  Workspace(int64_t parts, int64_t floats) : each_(ceil_div(floats, kLanes) + 4), values_(parts * each_) {}
  float* operator[](int64_t part) { return reinterpret_cast<float*>(&values_[part * each_]); }

 private:
  int64_t each_;
  std::vector<Vec> values_;
};

// A row length of whole vectors. Their number is odd, so that a column falls in every set of the cache.
inline int64_t padded(int64_t floats) { return (ceil_div(floats, kLanes) | 1) * kLanes; }

// Cuts each image into `pieces` runs of at most about `most` pixels.
struct Pieces {
  MapShape shape;
  int64_t size, pieces;

  Pieces(const MapShape& shape, int64_t most);
  int64_t count() const { return shape.batch * pieces; }

  // Calls body(part, index, first pixel in the batch, run). With `whole_images`, parts share no image.
  void for_each(int parts, const std::function<void(int, int64_t, int64_t, const Run&)>& body,
                bool whole_images = false) const;
};

// activation(batch_norm(y) + residual) * gate, where the gate has a value for each image and channel.
class Activator {
 public:
  Activator(const Finish& finish, int64_t channels, const float* gate = nullptr);

  bool is_identity() const { return !finish_.norm && finish_.activation.curve == Curve::none && !gate_; }

  // Adds the results to `sums`, if that is given. It has whole vectors, from the run's first channel on.
  void apply(const Run& run, const Pixels& y, const Pixels& target, const Pixels& residual = {},
             float* sums = nullptr) const;
  // Also writes the activation's slopes, and if asked its values before the gate. All take whole vectors.
  void apply_with_slopes(const Run& run, const Pixels& y, const Pixels& target, const Pixels& slopes,
                         const Pixels& ungated = {}) const;

  // Writes y's gradient from the result's, plus `onto` if that is given, and gathers batch norm's sums.
  void pass_gradient(const Run& run, const Pixels& y, const Pixels& slopes, const Pixels& gradient,
                     const Pixels& onto, const Pixels& target, ChannelSums& sums, int part) const;
  void record(const ChannelSums& sums, const NormalisationGradients& gradients) const;

 private:
  struct Constants {
    Vec mean, scale, bias;
  };

  DCF_INLINE Vec gate_of(const Run& run, int64_t vector, int lanes) const {
    if (!gate_) return broadcast(1);
    return load_first(gate_ + run.image * channels_ + run.first_channel + vector * kLanes, lanes);
  }

  Finish finish_;
  int64_t channels_;
  const float* gate_;
  std::vector<Constants> constants_;
};

// Calls body(vector, lanes, begin, end) for a few pixels at a time, so nearly in the order of memory.
template <class Body>
DCF_INLINE void for_each_column(const Run& run, const Body& body) {
  const int64_t pixels = run.pixels, channels = run.channels;
  for (int64_t begin = 0; begin < pixels; begin += kColumnPixels) {
    const int64_t end = std::min(begin + kColumnPixels, pixels);
    for (int64_t channel = 0; channel < channels; channel += kLanes)
      body(channel / kLanes, static_cast<int>(std::min<int64_t>(kLanes, channels - channel)), begin, end);
  }
}

}  // namespace dcf
