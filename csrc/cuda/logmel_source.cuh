// Where the register log-mel kernel finds a frame's samples.
#pragma once

#include "common/logmel.h"
#include "cuda/device.cuh"

namespace dcf {

constexpr int64_t kIndexLimit = int64_t{1} << 30;  // for what is indexed with 32 bits

// Which shortcuts to the samples a call allows. All of them give the same values as padded_sample.
struct Source {
  bool has_whole_frames;  // n_fft floats or int16s can be read in one run
  bool pads_once;         // each side's padding is one straight run of indices
  int length, before = 0, after = 0, direction = 0;

  explicit Source(const LogMel& op)
      : has_whole_frames(op.dtype != DType::float64 && op.samples >= op.n_fft && op.sample_stride > 0),
        pads_once(has_whole_frames && !op.lengths && op.samples * op.sample_stride < kIndexLimit &&
                  op.start > -op.samples && op.start + (op.frames - 1) * op.hop + op.n_fft < 2 * op.samples),
        length(op.samples) {
    if (!pads_once) return;
    before = padded_index(-1, length, op.pad_mode);
    after = padded_index(length, length, op.pad_mode);
    direction = padded_index(length + 1, length, op.pad_mode) - after;
  }

  // Without a branch, so that a loop's loads overlap.
  template <class T>
  DCF_DEVICE float once_padded(const T* clip, int stride, int position) const {
    const int left = before + direction * (position + 1), right = after + direction * (position - length);
    const int outside = position < 0 ? left : right;
    const int index = unsigned(position) < unsigned(length) ? position : outside;
    const float value = __ldg(clip + unsigned(max(index, 0) * stride));
    return index < 0 ? 0.0f : value;
  }
};

// Where a frame is. Indices past the last frame stand for the last one.
struct Place {
  unsigned clip, frame;

  DCF_DEVICE Place(const LogMel& op, unsigned index) {
    index = min(index, unsigned(op.clips * op.frames - 1));
    clip = index / unsigned(op.frames);
    frame = index - clip * unsigned(op.frames);
  }

  DCF_DEVICE int64_t start(const LogMel& op) const { return op.start + frame * op.hop; }

  // The nearest frame that needs no padding or, failing that, any n_fft values that are safe to read.
  DCF_DEVICE const char* nearest_samples(const LogMel& op, const Source& source) const {
    if (!source.has_whole_frames) return reinterpret_cast<const char*>(op.window);
    const int64_t first = max(int64_t{0}, min(start(op), op.samples - op.n_fft));
    return static_cast<const char*>(op.waveform) +
           (clip * op.clip_stride + first * op.sample_stride) * sample_bytes(op);
  }

  // The frame's second half: the frames before it bring most of the first.
  template <class Shared>
  DCF_DEVICE void prefetch(const LogMel& op, const Source& source, int lane) const {
    prefetch_to_l2(nearest_samples(op, source) +
                   (Shared::kPoints + Shared::kPoints / Shared::kLanes * lane) * sample_bytes(op));
  }

  static DCF_DEVICE int sample_bytes(const LogMel& op) { return op.dtype == DType::int16 ? 2 : 4; }
};

}  // namespace dcf
