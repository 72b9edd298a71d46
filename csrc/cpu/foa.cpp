#include "common/foa.h"

#include "cpu/logmel_frames.h"
#include "cpu/parallel.h"

namespace dcf {
namespace {

// One channel of every recording, as a batch of its own.
LogMel channel_of(const LogMel& op, int channel) {
  const int size = op.dtype == DType::float32 ? 4 : op.dtype == DType::int16 ? 2 : 8;
  LogMel own = op;
  own.waveform = static_cast<const char*>(op.waveform) + channel * op.clip_stride * size;
  own.clip_stride *= kFoaChannels;
  return own;
}

FeatureView map_of(const FeatureView& out, int map) {
  return {out.frame(map, 0), out.clip_stride * kFoaMaps, out.frame_stride, out.value_stride};
}

// What a group of frames keeps of each bin from one channel to the next.
struct Field {
  static constexpr int kVectorsPerBin = 3 + kFoaAxes;
  Complex<Vec>* w;
  Vec *power, *intensity;  // (bins) and (axes, bins)
  int bins;

  Field(Vec* memory, int count)
      : w(&at(memory, 0)), power(memory + 2 * count), intensity(memory + 3 * count), bins(count) {}

  // Also leaves each bin's squared magnitude in its real part's place.
  void add(int channel, const Slot* slots, Vec* spectrum) const {
    Vec* along = intensity + foa_axis(channel) * bins;
    for (int k = 0, count = bins; k < count; ++k) {
      Complex<Vec>& place = at(spectrum, slots[k]);
      const Complex<Vec> bin{place.re, place.im};
      const Vec squared = place.re = norm(bin);
      if (channel == 0) {
        w[k].re = bin.re, w[k].im = bin.im;
        power[k] = squared;
      } else {
        along[k] = active_intensity(w[k], bin);
        power[k] = channel == kFoaChannels - 1 ? intensity_scale(power[k] + squared) : power[k] + squared;
      }
    }
  }

  // After the last channel, `power` holds the scale.
  Vec normalised(int axis, int k) const { return intensity[axis * bins + k] * power[k]; }
};

}  // namespace

void foa_features(const LogMel& op, const FeatureView& out, const Queue&) {
  const FrameFft& fft = cached_fft<FrameFft>(op.n_fft);
  const LogMel channels[] = {channel_of(op, 0), channel_of(op, 1), channel_of(op, 2), channel_of(op, 3)};
  const int parts = frame_parts(op), width = op.width(), value_vectors = round_up(width, kLanes);
  const FrameWorkspaces workspaces(op, parts, fft.workspace(),
                                   value_vectors + Field::kVectorsPerBin * op.bins());
  const int64_t frames = op.clips * op.frames;
  parallel_for(ceil_div(frames, kLanes), parts, [&](int part, int64_t begin, int64_t end) {
    const FrameWorkspace work = workspaces.prepare(part, fft.window_scale());
    Vec* values = work.extra;
    const Field field(values + value_vectors, op.bins());
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      FrameGroup group;
      for (int channel = 0; channel < kFoaChannels; ++channel) {
        FrameReader(channels[channel], first, frames, work.staging).next(group);
        fft.forward<false>(group.samples, work.window, work.spectrum, group.upcoming);
        field.add(channel, fft.bin_slots(), work.spectrum);
        compute_features(op, fft.bin_slots(), work.spectrum, values);
        write_frames(group, values, width, map_of(out, channel));
      }
      for (int axis = 0; axis < kFoaAxes; ++axis) {
        for (int i = 0; i < width; ++i)
          values[i] = filtered(op.filters, i, [&](int k) { return field.normalised(axis, k); });
        write_frames(group, values, width, map_of(out, kFoaChannels + axis));
      }
    }
  });
}

}  // namespace dcf
