// From samples as files hold them to the float rows that the other kernels read.
#pragma once

#include "common/portable.h"

namespace dcf {

// Samples of int16, int32, float32 or float64. An integer type's range is full scale.
struct Pcm {
  const void* data;
  DType dtype;
  int64_t channels, samples, channel_stride, sample_stride;
};

// Writes each channel as a row, or with `mix` one row: their mean, summed in order in float32.
void pcm_to_floats(const Pcm& pcm, bool mix, float* rows, int64_t row_stride);

// Little-endian samples of three bytes, each into the top of an int32.
void unpack_24_bit(const uint8_t* bytes, int64_t count, int32_t* samples);

}  // namespace dcf
