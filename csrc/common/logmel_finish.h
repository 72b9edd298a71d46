// The steps after log-mel that look beyond one frame: a floor below each clip's peak, and deltas.
#pragma once

#include "common/portable.h"

namespace dcf {

struct LogMelFinish {
  float* features;  // contiguous (clips, channels, frames, mels). Channel 0 is given; each next is its delta.
  int64_t clips, channels, frames, mels;
  const int64_t* frame_counts;  // each clip's own frames, or null. Deltas past them are zero.
  float range;                  // how far below its clip's peak a value may lie; negative for no limit
  int reach;                    // frames to each side of a delta

  DCF_INLINE float* map(int64_t clip, int64_t channel) const {
    return features + (clip * channels + channel) * frames * mels;
  }

  // The least-squares slope over time at `frame`, the clip's first and last frames repeated.
  // read(t) is the value, or a vector of values, at frame t.
  template <class V, class Read>
  DCF_INLINE V delta(int64_t clip, int64_t frame, const Read& read) const {
    const int64_t last = (frame_counts && frame_counts[clip] < frames ? frame_counts[clip] : frames) - 1;
    V sum{};
    if (frame > last) return sum;
    for (int n = 1; n <= reach; ++n) {
      sum += (read(frame + n > last ? last : frame + n) - read(frame < n ? 0 : frame - n)) *
             static_cast<float>(n);
    }
    return sum * (3.0f / (reach * (reach + 1) * (2 * reach + 1)));
  }
};

// NaN never counts as a peak, and stays where it is.
void logmel_finish(const LogMelFinish& op, const Queue& queue);

}  // namespace dcf
