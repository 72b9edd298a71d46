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
  int rows, columns;  // that the map has from the tile's corner on, as far as the halo goes

  static DCF_INLINE int64_t count(const MapShape& shape) {
    return shape.batch * ceil_div(shape.height, kHeight) * ceil_div(shape.width, kWidth);
  }

  DCF_DEVICE InputTile(const MapShape& shape, uint64_t index) {
    const uint64_t across = ceil_div(shape.width, kWidth), down = ceil_div(shape.height, kHeight);
    const uint64_t line = index / across;
    clip = line / down;
    top = (line - clip * down) * kHeight;
    left = (index - line * across) * kWidth;
    rows = min(shape.height - top, int64_t{kHeight + K / 2});
    columns = min(shape.width - left, int64_t{kWidth + K / 2});
  }

  // The whole block copies x - centre_of(channel), where x is zero outside the map.
  template <int Threads, class Centre>
  DCF_DEVICE void load(const FirstConvolution& conv, const Centre& centre_of, float* pixels) const {
    const int64_t height = conv.shape.height, width = conv.shape.width;
    const int first_row = top ? -(K / 2) : 0, first_column = left ? -(K / 2) : 0;
    __syncthreads();  // others may still be reading the last tile
    for (int channel = 0; channel < conv.in_channels; ++channel) {
      const float* corner = conv.x + ((clip * conv.in_channels + channel) * height + top) * width + left;
      const float centre = centre_of(channel);
      float values[ceil_div(kFloats, Threads)];
      DCF_UNROLL
      for (int turn = 0; turn * Threads < kFloats; ++turn) {
        const int i = turn * Threads + threadIdx.x, h = i / kPitch - K / 2, w = i % kPitch - K / 2;
        const bool inside = h >= first_row && h < rows && w >= first_column && w < columns;
        values[turn] = inside ? corner[h * width + w] : 0.0f;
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
