// The tiles of the input that the first layer's kernels work on.
#pragma once

#include "common/first_layer.h"
#include "cuda/device.cuh"

namespace dcf {

// 32 x 16 pixels. In shared memory each input channel also has its halo, on rows that are 16-byte aligned.
template <int K>
struct InputTile {
  static constexpr int kHeight = 32, kWidth = 16, kPitch = 20, kFloats = (kHeight + K - 1) * kPitch;
  int64_t clip, top, left;

  static DCF_INLINE int64_t count(const MapShape& shape) {
    return shape.batch * ceil_div(shape.height, kHeight) * ceil_div(shape.width, kWidth);
  }

  DCF_DEVICE InputTile(const MapShape& shape, int64_t index) {
    const int64_t across = ceil_div(shape.width, kWidth), down = ceil_div(shape.height, kHeight);
    clip = index / across / down;
    top = index / across % down * kHeight;
    left = index % across * kWidth;
  }

  // The whole block copies x - centre_of(channel), where x is zero outside the map.
  template <int Threads, class Centre>
  DCF_DEVICE void load(const FirstConvolution& conv, const Centre& centre_of, float* pixels) const {
    const int64_t height = conv.shape.height, width = conv.shape.width;
    __syncthreads();  // others may still be reading the last tile
    for (int channel = 0; channel < conv.in_channels; ++channel) {
      const float* plane = conv.x + (clip * conv.in_channels + channel) * height * width;
      const float centre = centre_of(channel);
      float values[ceil_div(kFloats, Threads)];
      DCF_UNROLL
      for (int turn = 0; turn * Threads < kFloats; ++turn) {
        const int i = turn * Threads + threadIdx.x;
        const int64_t h = top + i / kPitch - K / 2, w = left + i % kPitch - K / 2;
        values[turn] =
            i < kFloats && h >= 0 && h < height && w >= 0 && w < width ? plane[h * width + w] : 0.0f;
      }
      DCF_UNROLL
      for (int turn = 0; turn * Threads < kFloats; ++turn) {
        const int i = turn * Threads + threadIdx.x;
        if (i < kFloats) pixels[channel * kFloats + i] = values[turn] - centre;
      }
    }
    __syncthreads();
  }
};

template <int N>
DCF_DEVICE void load_row(const float* source, float (&row)[N]) {
  DCF_UNROLL
  for (int i = 0; i < N; i += 4) {
    const auto packet = load_packet<4>(source + i);
    DCF_UNROLL
    for (int j = 0; j < 4 && i + j < N; ++j) row[i + j] = packet[j];
  }
}

}  // namespace dcf
