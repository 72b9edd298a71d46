// The tile sizes that a convolution can use, each with its two-dimensional transforms.
#pragma once

#include <span>

#include "cpu/patch.h"

namespace dcf {

constexpr int kMostPoints = 8;

// Transformed values: for each position of a tile, a matrix whose rows are kChannelBlock floats apart.
struct Panels {
  float* data;
  int64_t position_stride;

  Panels at(int64_t row, int64_t channel = 0) const {
    return {data + row * kChannelBlock + channel, position_stride};
  }
};

// Each transform takes one tile or filter, and `vectors` vectors of channels.
struct Tiling {
  int size;           // of the filter
  int rows, columns;  // of a tile's output

  void (*expand_input)(const float* const* rows, int64_t offset, int64_t pixel_stride, Panels target,
                       int vectors);
  void (*expand_tile)(const float* source, int64_t row_stride, Panels target, int vectors);
  void (*project_tile)(Panels source, float* target, int64_t row_stride, int vectors);
  // A filter's taps are kChannelBlock floats apart, as are a tile's pixels.
  void (*expand_filter)(const float* source, Panels target, int vectors);
  void (*project_filter)(Panels source, float* target, int vectors);

  int input_rows() const { return rows + size - 1; }
  int positions() const { return input_rows() * (columns + size - 1); }
};

std::span<const Tiling> tilings();

}  // namespace dcf
