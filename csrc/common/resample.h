// Resampling by a rational factor: a filter that repeats every `up` outputs and `down` inputs.
#pragma once

#include "common/portable.h"

namespace dcf {

// Rows of samples in, and rows of samples out. Output 0 lies at input `start`, and zeros surround the input.
struct Resampling {
  const float* input;
  float* output;
  int64_t rows, samples, count, input_stride, output_stride, start;
};

constexpr int kBandOutputs = 16;

// Each kBandOutputs neighbouring outputs of a period weigh the same `taps` inputs.
struct ResampleBands {
  const float* weights;  // (bands, taps, kBandOutputs)
  int up, down, taps, lead;

  DCF_INLINE int size() const { return ceil_div(up, kBandOutputs); }
  // The band's first input, counted from the start of its period.
  DCF_INLINE int64_t first(int band) const { return int64_t{band} * kBandOutputs * down / up - lead; }
};

// What the first inputs add to the first outputs, where a filter starts up differently from how it goes on.
struct ResampleHead {
  const float* weights;  // (inputs, outputs)
  int inputs, outputs;
};

void resample_bands(const Resampling& op, const ResampleBands& bands, const Queue& queue);
// op.start is 0.
void add_resample_head(const Resampling& op, const ResampleHead& head, const Queue& queue);

}  // namespace dcf
