#include <atomic>

#include "cpu/logmel_frames.h"
#include "cpu/parallel.h"

namespace dcf {
namespace {

// Writes value(i), a vector over the group's frames, for each i below `width`.
template <class Value>
DCF_INLINE void write_frames(const FrameGroup& group, const FeatureView& out, int width, const Value& value) {
  float* frames[kLanes];
  const int count = group.count;
  for (int lane = 0; lane < count; ++lane) frames[lane] = out.frame(group.clip[lane], group.frame[lane]);
  const int64_t stride = out.value_stride;
  const bool lanes_adjacent = out.frame_stride == 1 && group.is_run();
  for (int first = 0; first < width; first += kLanes) {
    const int values = std::min(kLanes, width - first);
    Vec block[kLanes];
    for (int i = 0; i < kLanes; ++i) block[i] = i < values ? value(first + i) : Vec{};
    if (stride == 1) {
      transpose(block);
      for (int lane = 0; lane < count; ++lane) store_first(frames[lane] + first, block[lane], values);
    } else if (lanes_adjacent) {
      for (int i = 0; i < values; ++i) {
        // There are more rows than the hardware's prefetcher follows.
        __builtin_prefetch(frames[0] + (first + i) * stride + 2 * kLanes, 1, 2);
        store_first(frames[0] + (first + i) * stride, block[i], count);
      }
    } else {
      for (int i = 0; i < values; ++i) {
        for (int lane = 0; lane < count; ++lane) frames[lane][(first + i) * stride] = block[i][lane];
      }
    }
  }
}

void write_features(const LogMel& op, const FrameGroup& group, const Slot* slots, Vec* spectrum,
                    const FeatureView& out) {
  const auto bin = [=](int k) { return at(spectrum, slots[k]).re; };
  if (op.is_complex()) {
    return write_frames(group, out, op.width(),
                        [&](int i) { return i % 2 ? at(spectrum, slots[i / 2]).im : bin(i / 2); });
  }
  if (op.power != 2) {
    for (int k = 0; k < op.bins(); ++k) at(spectrum, slots[k]).re = raised(bin(k), op.power);
  }
  const FilterBank filters = op.filters;
  const Logarithm log = op.log;
  write_frames(group, out, op.width(),
               [&](int i) { return compressed(filters.bands ? filtered(filters, i, bin) : bin(i), log); });
}

void write_silence_past_lengths(const LogMel& op, const FeatureView& out) {
  const float silence = compressed(0.0f, op.log);
  for (int64_t clip = 0; clip < op.clips; ++clip) {
    for (int64_t frame = op.frames_in(op.length_of(clip)); frame < op.frames; ++frame) {
      for (int i = 0; i < op.width(); ++i) out.frame(clip, frame)[i * out.value_stride] = silence;
    }
  }
}

}  // namespace

bool logmel_forward(const LogMel& op, const FeatureView& out, const Queue&) {
  const FrameFft& fft = FrameFft::cached(op.n_fft);
  const int parts = frame_parts(op);
  const FrameWorkspaces workspaces(op, fft, parts, 0);
  const int64_t frames = op.clips * op.frames;
  std::atomic<bool> finite = true;
  parallel_for(ceil_div(frames, kLanes), parts, [&](int part, int64_t begin, int64_t end) {
    const FrameWorkspace work = workspaces.prepare(part);
    FrameReader reader(op, begin * kLanes, std::min(end * kLanes, frames), work.staging);
    Vec poison{};
    for (FrameGroup group; reader.next(group);) {
      if (op.is_complex()) {
        fft.forward<false>(group.samples, work.window, work.spectrum);
      } else {
        fft.forward<true>(group.samples, work.window, work.spectrum);
      }
      // Every sample reaches bin 0, and only NaN or infinity times zero is not zero.
      poison += at(work.spectrum, fft.bin_slots()[0]).re * 0;
      write_features(op, group, fft.bin_slots(), work.spectrum, out);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (poison[lane] != 0) finite = false;
    }
  });
  if (op.lengths) write_silence_past_lengths(op, out);
  return finite;
}

}  // namespace dcf
