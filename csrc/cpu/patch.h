// Rectangles of channels-last maps. Kernels work on these, so that one can feed another while in cache.
#pragma once

#include <vector>

#include "common/batch_norm.h"
#include "cpu/parallel.h"
#include "cpu/prefetcher.h"
#include "cpu/simd.h"

namespace dcf {

// A patch's channels start at a multiple of this, and per-channel arrays are padded to one.
constexpr int kChannelBlock = 64;

// How many vectors of channels a register-blocked loop covers: 32 registers allow four, 16 allow two.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kStripVectors = 4;
#else
constexpr int kStripVectors = 2;
#endif
constexpr int kStrip = kStripVectors * kLanes;

struct Patch {
  int64_t image, top, left, first_channel;
  int64_t rows, columns, channels;
};

// Memory that holds a patch, from its first element on.
struct View {
  float* data;
  int64_t row_stride, pixel_stride;
  bool bypasses_cache = false;  // only for whole, aligned vectors

  DCF_INLINE float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * pixel_stride;
  }

  DCF_INLINE void put(float* target, Vec value, int lanes) const {
#ifdef __AVX__
    // The locked instruction that ends a parallel region, or takes the GIL, makes these stores visible.
    if (bypasses_cache) {
      asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<Vec*>(target)) : "v"(value));
      return;
    }
#endif
    store_first(target, value, lanes);
  }
};

struct Map {
  MapShape shape;
  float* data;

  Map(const MapShape& shape, const void* data)
      : shape(shape), data(static_cast<float*>(const_cast<void*>(data))) {}

  View view(const Patch& patch) const {
    const int64_t pixel = (patch.image * shape.height + patch.top) * shape.width + patch.left;
    return {data + pixel * shape.channels + patch.first_channel, shape.width * shape.channels,
            shape.channels};
  }

  // Lists every channel of the patch's pixels.
  void list(Patch patch, Prefetcher& upcoming) const {
    patch.first_channel = 0;
    upcoming.add(view(patch).data, patch.columns * shape.channels, patch.rows, shape.width * shape.channels);
  }
};

// The same place before pooling, and after it.
inline Patch unpooled(const Patch& p, Pool pool) {
  if (pool == Pool::none) return p;
  return {p.image, 2 * p.top, 2 * p.left, p.first_channel, 2 * p.rows, 2 * p.columns, p.channels};
}

inline Patch pooled(const Patch& p, Pool pool) {
  if (pool == Pool::none) return p;
  return {p.image, p.top / 2, p.left / 2, p.first_channel, p.rows / 2, p.columns / 2, p.channels};
}

// Calls body(channel, lanes) for each vector of `channels`.
template <class Body>
DCF_INLINE void for_each_vector(int64_t channels, const Body& body) {
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    body(channel, static_cast<int>(std::min<int64_t>(kLanes, channels - channel)));
  }
}

// Calls body(pool) with the pooling as a compile-time constant.
template <class Body>
DCF_INLINE void with_pool(Pool pool, const Body& body) {
  if (pool == Pool::none) return body(std::integral_constant<Pool, Pool::none>{});
  if (pool == Pool::average) return body(std::integral_constant<Pool, Pool::average>{});
  body(std::integral_constant<Pool, Pool::max>{});
}

inline int map_parts(const MapShape& shape) { return part_count(shape.pixels() * shape.channels, 1 << 14); }

// Calls body(part, patch) for small patches that cover the map. They start at even rows and columns.
template <class Body>
void for_each_patch(const MapShape& shape, int parts, const Body& body) {
  constexpr int64_t kPixels = 64;
  const int64_t columns = std::min(shape.width, kPixels), across = ceil_div(shape.width, columns);
  const int64_t rows = round_up(kPixels / columns, 2), down = ceil_div(shape.height, rows);
  parallel_for(shape.batch * down * across, parts, [&](int part, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t top = index / across % down * rows, left = index % across * columns;
      body(part, Patch{index / (across * down), top, left, 0, std::min(rows, shape.height - top),
                       std::min(columns, shape.width - left), shape.channels});
    }
  });
}

DCF_INLINE float lane_sum(Vec value) {
  using Quad = float __attribute__((vector_size(4 * sizeof(float))));
  Quad quads[kLanes / 4], sum{};
  std::memcpy(quads, &value, sizeof(value));
  for (const Quad quad : quads) sum += quad;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

typedef double DoubleVec __attribute__((vector_size(kLanes * sizeof(double)), aligned(alignof(double))));

DCF_INLINE DoubleVec widen(Vec value) { return __builtin_convertvector(value, DoubleVec); }

// Several kinds of per-channel sum. Each part adds short float sums to doubles of its own.
class ChannelSums {
 public:
  ChannelSums(int parts, int kinds, int64_t channels)
      : parts_(parts), kinds_(kinds), stride_(round_up(channels, kChannelBlock)) {
    values_.resize(parts * (kinds * stride_ + kGap));
  }

  DCF_INLINE void add(int part, int kind, int64_t channel, DoubleVec value) {
    *reinterpret_cast<DoubleVec*>(&values_[index(part, kind, channel)]) += value;
  }

  double total(int kind, int64_t channel) const {
    double sum = 0;
    for (int part = 0; part < parts_; ++part) sum += values_[index(part, kind, channel)];
    return sum;
  }

 private:
  static constexpr int kGap = 16;  // keeps parts off each other's cache lines

  int64_t index(int part, int kind, int64_t channel) const {
    return part * (kinds_ * stride_ + kGap) + kind * stride_ + channel;
  }

  int parts_, kinds_;
  int64_t stride_;
  std::vector<double> values_;
};

// A map that is computed where it is needed instead of being stored.
class Source {
 public:
  virtual void write(const Patch& patch, View target) const = 0;
  // Lists the stored maps that `write` reads.
  virtual void list(const Patch& patch, Prefetcher& upcoming) const = 0;

 protected:
  ~Source() = default;
};

// A unit's output. Shown every patch of that output's gradient, it gathers its parameters' gradients.
class Activation : public Source {
 public:
  virtual ChannelSums new_sums(int parts) const = 0;
  virtual void add_gradient(const Patch& patch, View gradient, ChannelSums& sums, int part) const = 0;

 protected:
  ~Activation() = default;
};

inline void write_map(const Source& source, const Map& target) {
  // A map too large to stay in cache need not be read into it first.
  const MapShape& shape = target.shape;
  const bool bypasses_cache = shape.pixels() * shape.channels * sizeof(float) >= 8 << 20 &&
                              shape.channels % kLanes == 0 &&
                              reinterpret_cast<uintptr_t>(target.data) % sizeof(Vec) == 0;
  for_each_patch(shape, map_parts(shape), [&](int, const Patch& patch) {
    View view = target.view(patch);
    view.bypasses_cache = bypasses_cache;
    source.write(patch, view);
  });
}

inline ChannelSums gradient_sums(const Activation& activation, const Map& gradient) {
  const int parts = map_parts(gradient.shape);
  ChannelSums sums = activation.new_sums(parts);
  for_each_patch(gradient.shape, parts, [&](int part, const Patch& patch) {
    activation.add_gradient(patch, gradient.view(patch), sums, part);
  });
  return sums;
}

}  // namespace dcf
