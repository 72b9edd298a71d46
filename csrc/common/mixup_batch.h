// A training batch in one pass over the feature bank: crop, scale, mix inputs and targets, mask.
#pragma once

#include <limits>

#include "common/portable.h"

namespace dcf {

constexpr int kMasks = 2;

struct Mask {
  int32_t begin, end;
};

// One row of a plan. dcasefast.ops.mixup_batch.EXAMPLE has the same layout.
struct Example {
  int64_t clips[2], offsets[2];
  float weight;  // of the first clip
  float level;   // added after scaling
  Mask time_masks[kMasks], mel_masks[kMasks];
};

struct Span {
  int64_t start, length;  // rows of the bank
};

// Where a span's features are, if not at its rows.
struct Place {
  int64_t value, frames;  // the first float, and how many frames are stored from there
};

struct MixupBatch {
  int64_t values, bank_rows, clips, runs, batch;
  int frames, channels, mels, classes;
  const float* features;  // (values), in frames of (channels, mels)
  const Span* spans;      // (clips)
  const Place* places;    // (clips) or null
  const float* padding;   // the frame that follows a place's own, or null
  const float *mean, *scale;
  const float* clip_targets;   // (clips, classes)
  const float* frame_targets;  // (bank_rows or runs, classes) or null
  const int64_t* run_starts;   // (runs) or null: each row of frame targets holds from this bank row on
  const Example* plan;         // (batch)
  float* inputs;               // (batch, channels, frames, mels)
  float* mixed_clip_targets;   // (batch, classes)
  float* mixed_frame_targets;  // (batch, frames, classes) or null
};

// A stretch of one clip. It starts over when it reaches the clip's end.
struct Crop {
  int64_t clip, start, length, offset;
  Place place;

  DCF_INLINE int64_t position(int frame) const {
    const int64_t unwrapped = offset + frame;
    return unwrapped < length ? unwrapped : unwrapped % length;
  }

  DCF_INLINE int64_t row(int frame) const { return start + position(frame); }

  DCF_INLINE const float* features(const MixupBatch& op, int frame) const {
    const int64_t at = position(frame);
    return at < place.frames ? op.features + place.value + at * op.channels * op.mels : op.padding;
  }
};

// False, with a crop that is safe to read, if the plan, the span or its place points outside the bank.
DCF_INLINE bool find_crop(const MixupBatch& op, int64_t clip, int64_t offset, Crop& crop) {
  crop = {0, 0, 1, 0, {0, 1}};
  if (clip < 0 || clip >= op.clips) return false;
  const Span span = op.spans[clip];
  if (offset < 0 || offset >= span.length) return false;
  if (span.start < 0 || span.start > op.bank_rows - span.length) return false;
  const int width = op.channels * op.mels;
  Place place{0, span.length};
  if (op.places) {
    place = op.places[clip];
    if (place.value < 0 || place.value > op.values) return false;
    if (place.frames > (op.values - place.value) / width) return false;
    if (place.frames < span.length && !op.padding) return false;
  } else {
    place.value = span.start * width;
  }
  crop = {clip, span.start, span.length, offset, place};
  return true;
}

// The row of `frame_targets` that holds for a row of the bank.
DCF_INLINE int64_t target_row(const MixupBatch& op, int64_t row) {
  if (!op.run_starts) return row;
  int64_t low = 0, high = op.runs;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (op.run_starts[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

struct Mixture {
  Crop first, second;
  float weight;

  // A GPU cannot raise an error without a host sync, so every back end answers a bad example with NaN.
  DCF_INLINE Mixture(const MixupBatch& op, const Example& example) {
    const bool found_first = find_crop(op, example.clips[0], example.offsets[0], first);
    const bool found_second = find_crop(op, example.clips[1], example.offsets[1], second);
    weight = found_first && found_second ? example.weight : std::numeric_limits<float>::quiet_NaN();
  }

  template <class T>
  DCF_INLINE T mix(T of_first, T of_second) const {
    return weight * of_first + (1 - weight) * of_second;
  }
};

DCF_INLINE bool is_masked(const Mask (&masks)[kMasks], int index) {
  bool masked = false;
  DCF_UNROLL
  for (int i = 0; i < kMasks; ++i) masked |= masks[i].begin <= index && index < masks[i].end;
  return masked;
}

void mixup_batch(const MixupBatch& op, const Queue& queue);

}  // namespace dcf
