// Steps that turn one spectrogram into another of the same shape. T is float or double.
#pragma once

#include <cstdint>

namespace dcf {

struct Decibels {
  bool of_amplitudes;  // the values are squared first
  double floor;        // the least power
  double reference;    // the power at 0 dB; negative for the peak's
  double range;        // how far below the peak a result may lie
};

// Each of `groups` runs of `size` values has a peak of its own. False if a power is not finite.
template <class T>
bool to_decibels(const Decibels& op, const T* values, int64_t groups, int64_t size, T* out);

// A contiguous array as (outer, frames, inner).
struct TimeAxis {
  int64_t outer, frames, inner;
};

// `weights` is (width, width), and each row sums to zero. The middle row slides along the frames. The others
// give the first and the last width / 2 results, from the first and the last `width` frames.
template <class T>
void delta(const TimeAxis& shape, const T* values, const T* weights, int width, T* out);

// The median of `width` frames around each, with the ends mirrored. For an even width, the upper one.
template <class T>
void running_median(const TimeAxis& shape, const T* values, int width, T* out);

struct Pcen {
  double smoothing, gain, bias, power, eps;
};

// Per-channel energy normalisation. `state` is the smoother's, (outer, inner), and is carried forward.
// False if a value is negative or not finite.
template <class T>
bool pcen(const Pcen& op, const TimeAxis& shape, const T* values, double* state, T* out);

}  // namespace dcf
