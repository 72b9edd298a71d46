// First-order Ambisonics: four log-mels and three intensity vector maps from one FFT of each channel.
#pragma once

#include "common/logmel.h"

namespace dcf {

constexpr int kFoaChannels = 4, kFoaAxes = 3, kFoaMaps = kFoaChannels + kFoaAxes;

// Channels come in ACN order (W, Y, Z, X), and the intensity maps in the order x, y, z.
DCF_INLINE int foa_axis(int channel) { return channel % kFoaAxes; }

// Re(conj(w) bin)
template <class V>
DCF_INLINE V active_intensity(const Complex<V>& w, const Complex<V>& bin) {
  return w.re * bin.re + w.im * bin.im;
}

// What makes a plane wave's intensity a unit vector, from the four channels' summed power.
template <class V>
DCF_INLINE V intensity_scale(V power) {
  return 1.0f / (1e-8f + 0.5f * power);
}

// op.clips counts recordings, but the strides of `op` and `out` step from one channel or map to the next.
// `op` has filters and no lengths.
void foa_features(const LogMel& op, const FeatureView& out, const Queue& queue);

}  // namespace dcf
