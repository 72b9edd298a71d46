#include <atomic>

#include "cpu/logmel_frames.h"
#include "cpu/parallel.h"
#include "cpu/wide_fft.h"

namespace dcf {

void write_frames(const FrameGroup& group, const Vec* values, int width, const FeatureView& out) {
  float* frames[kLanes];
  const int count = group.count;
  for (int lane = 0; lane < count; ++lane) frames[lane] = out.frame(group.clip[lane], group.frame[lane]);
  const int64_t stride = out.value_stride;
  if (stride == 1) {
    for (int first = 0; first < width; first += kLanes) {
      Vec block[kLanes];
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = values[first + i];
      transpose(block);
      DCF_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane < count) store_first(frames[lane] + first, block[lane], std::min(kLanes, width - first));
      }
    }
  } else if (out.frame_stride == 1 && group.is_run()) {
    float* row = frames[0];
    for (int i = 0; i < width; ++i, row += stride) {
      // There are more rows than the hardware's prefetcher follows.
      __builtin_prefetch(row + 32, 1, 2);
      store_first(row, values[i], count);
    }
  } else {
    for (int i = 0; i < width; ++i) {
      for (int lane = 0; lane < count; ++lane) frames[lane][i * stride] = values[i][lane];
    }
  }
}

// Each step is a short loop of its own, so that the processor overlaps many turns of it.
void compute_features(const LogMel& op, const Slot* slots, Vec* spectrum, Vec* values) {
  const auto bin = [=](int k) { return at(spectrum, slots[k]).re; };
  const int bins = op.bins(), width = op.width();
  if (op.is_complex()) {
    for (int k = 0; k < bins; ++k) at(values + 2 * k, 0) = at(spectrum, slots[k]);
    return;
  }
  if (const float power = op.power; power != 2) {
    for (int k = 0; k < bins; ++k) at(spectrum, slots[k]).re = raised(bin(k), power);
  }
  if (const FilterBank filters = op.filters; filters.bands) {
    for (int i = 0; i < width; ++i) values[i] = filtered(filters, i, bin);
  } else {
    for (int k = 0; k < bins; ++k) values[k] = bin(k);
  }
  if (const Logarithm log = op.log; log.enabled) {
    for (int i = 0; i < width; ++i) values[i] = compressed(values[i], log);
  }
}

namespace {

// Each of these returns zeros, or NaN if a frame is not finite: every sample reaches bin 0.
Vec run_group(const LogMel& op, const FrameFft& fft, const FrameGroup& group, const FrameWorkspace& work,
              const FeatureView& out) {
  if (op.is_complex()) {
    fft.forward<false>(group.samples, work.window, work.spectrum, group.upcoming);
  } else {
    fft.forward<true>(group.samples, work.window, work.spectrum, group.upcoming);
  }
  compute_features(op, fft.bin_slots(), work.spectrum, work.extra);
  write_frames(group, work.extra, op.width(), out);
  return at(work.spectrum, fft.bin_slots()[0]).re * 0;
}

// Filters [first, first + kLanes) over one frame's bins.
DCF_INLINE Vec filtered_block(const FilterBank& bank, int first, const float* bins) {
  IntVec lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  Vec sums[kLanes];
  DCF_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const Band& band = bank.bands[std::min(first + i, bank.size - 1)];
    const float *weights = bank.weights + band.offset, *inputs = bins + band.first;
    int left = band.count;
    Vec sum{};
    for (; left > kLanes; left -= kLanes, weights += kLanes, inputs += kLanes)
      sum += load(weights) * load(inputs);
    sums[i] = lanes < left ? sum + load(weights) * load(inputs) : sum;
  }
  return row_sums(sums);
}

Vec run_group(const LogMel& op, const WideFft& fft, const FrameGroup& group, const FrameWorkspace& work,
              const FeatureView& out) {
  const FilterBank filters = op.filters;
  const Logarithm log = op.log;
  const int width = op.width();
  Upcoming upcoming = group.upcoming;
  upcoming.divide(kLanes);
  float poison = 0;
  for (int lane = 0; lane < group.count; ++lane) {
    upcoming.fetch_part();
    float* bins = fft.squared_bins(group.samples[lane], work.window, work.spectrum);
    poison += bins[0] * 0;
    if (const float power = op.power; power != 2) {
      for (int k = 0; k < op.bins(); k += kLanes) store(bins + k, raised(load(bins + k), power));
    }
    Vec* values = work.extra + lane;
    for (int i = 0; i < width; i += kLanes)
      values[i] = filters.bands ? filtered_block(filters, i, bins) : load(bins + i);
    float* frame = out.frame(group.clip[lane], group.frame[lane]);
    for (int i = 0; i < width; i += kLanes) {
      values[i] = compressed(values[i], log);
      if (out.value_stride == 1) store_first(frame + i, values[i], std::min(kLanes, width - i));
    }
  }
  if (out.value_stride != 1) {
    for (int i = 0; i < width; i += kLanes) transpose(*reinterpret_cast<Vec(*)[kLanes]>(work.extra + i));
    write_frames(group, work.extra, width, out);
  }
  return broadcast(poison);
}

template <class Fft>
bool run_frames(const LogMel& op, const FeatureView& out) {
  const Fft& fft = cached_fft<Fft>(op.n_fft);
  const int parts = frame_parts(op);
  const FrameWorkspaces workspaces(op, parts, fft.workspace(), round_up(op.width(), kLanes));
  const int64_t frames = op.clips * op.frames;
  std::atomic<bool> finite = true;
  parallel_for(ceil_div(frames, kLanes), parts, [&](int part, int64_t begin, int64_t end) {
    const FrameWorkspace work = workspaces.prepare(part, fft.window_scale());
    FrameReader reader(op, begin * kLanes, std::min(end * kLanes, frames), work.staging);
    Vec poison{};
    for (FrameGroup group; reader.next(group);) {
      prepare_frames(op, group, work.prepared);
      poison += run_group(op, fft, group, work, out);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (poison[lane] != 0) finite = false;
    }
  });
  return finite;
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
  prefer_huge_pages(out.data, op.clips * op.frames * op.width());
  if (op.lengths) write_silence_past_lengths(op, out);
  // The number of frames must not sway this choice: a stream's bits would differ from the whole file's.
  return WideFft::suits(op.n_fft) && !op.is_complex() ? run_frames<WideFft>(op, out)
                                                      : run_frames<FrameFft>(op, out);
}

}  // namespace dcf
