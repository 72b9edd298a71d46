// A few numbers that describe each frame of a spectrogram or of a waveform. T is float or double.
#pragma once

#include <cstdint>
#include <vector>

namespace dcf {

// Strides count elements.
template <class T>
struct Spectra {
  const T* data;
  int64_t clips, bins, frames;
  int64_t clip_stride, bin_stride, frame_stride;
};

// These fill a contiguous (clips, values, frames), and return false if a bin is negative or not finite.

// Three values: the sum of the bins, and the mean and the variance of the bin's number, weighted by them.
template <class T>
bool spectral_moments(const Spectra<T>& spectra, T* out);

// The number of the first bin by which the running sum reaches `share` of the whole.
template <class T>
bool spectral_rolloff(const Spectra<T>& spectra, double share, T* out);

// The geometric over the arithmetic mean of max(floor, bin ^ power).
template <class T>
bool spectral_flatness(const Spectra<T>& spectra, double floor, double power, T* out);

struct ContrastBand {
  int64_t begin, end, count;
};

// Two values for each band: the means of its `count` lowest and of its `count` highest bins.
template <class T>
bool spectral_extremes(const Spectra<T>& spectra, const std::vector<ContrastBand>& bands, T* out);

// The local maxima among bins [begin, end) that exceed `share` of their frame's highest bin, each refined by
// a parabola. The bins must be contiguous, with a neighbour to each side of that range. `hz` and `heights`
// have room for every second of those bins. Returns how many there are.
template <class T>
int64_t spectral_peaks(const Spectra<T>& spectra, int64_t begin, int64_t end, double share, double hz_per_bin,
                       T* hz, T* heights);

// Frames of contiguous (clips, samples). What a frame holds outside its clip adds nothing.
struct Framing {
  int64_t clips, samples, start, length, hop, frames;
};

// Both fill (clips, frames).
template <class T>
void frame_mean_squares(const Framing& framing, const T* samples, T* out);

// How often a frame's samples pass from below -threshold to not below it, or back.
template <class T>
void frame_crossings(const Framing& framing, const T* samples, double threshold, T* out);

}  // namespace dcf
