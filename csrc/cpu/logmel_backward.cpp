// Recomputes each frame's spectrum, takes the gradient back through it, and adds the frames up.
#include "cpu/logmel_frames.h"
#include "cpu/parallel.h"

namespace dcf {
namespace {

// The group's output gradients, as one vector for each value. `target` has room for whole blocks.
void read_frames(const FrameGroup& group, const FeatureView& features, int width, Vec* target) {
  const float* frames[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int source = lane < group.count ? lane : 0;
    frames[lane] = features.frame(group.clip[source], group.frame[source]);
  }
  const int64_t stride = features.value_stride;
  if (stride == 1) {
    for (int first = 0; first < width; first += kLanes) {
      Vec block[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        block[lane] = load_first(frames[lane] + first, std::min(kLanes, width - first));
      }
      transpose(block);
      std::copy_n(block, kLanes, target + first);
    }
  } else if (features.frame_stride == 1 && group.is_run()) {
    for (int i = 0; i < width; ++i) target[i] = load_first(frames[0] + i * stride, group.count);
  } else {
    for (int i = 0; i < width; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) target[i][lane] = frames[lane][i * stride];
    }
  }
}

// Replaces each bin by the conjugate of its gradient. `levels` has room for the bins.
void differentiate_bins(const LogMel& op, const Slot* slots, Vec* spectrum, Vec* grad, Vec* levels) {
  const int bins = op.bins();
  if (op.is_complex()) {
    for (int k = 0; k < bins; ++k) at(spectrum, slots[k]) = {grad[2 * k], -grad[2 * k + 1]};
    return;
  }
  const FilterBank filters = op.filters, transposed = op.transposed;
  const float power = op.power;
  if (op.log.enabled) {
    for (int k = 0; k < bins; ++k) levels[k] = raised(norm(at(spectrum, slots[k])), power);
    for (int i = 0; i < op.width(); ++i) {
      const Vec level = filters.bands ? filtered(filters, i, [=](int k) { return levels[k]; }) : levels[i];
      grad[i] *= compressed_slope(level, op.log);
    }
  }
  for (int k = 0; k < bins; ++k) {
    Complex<Vec>& bin = at(spectrum, slots[k]);
    const Vec grad_level = filters.bands ? filtered(transposed, k, [=](int i) { return grad[i]; }) : grad[k];
    bin = scaled(conj(bin), grad_level * raised_slope(norm(bin), power));
  }
}

// The windowed gradient of each lane's frame, in rows of `pitch` floats.
void unpack_frames(const FrameFft& fft, int n_fft, const float* window, Vec* work, float* rows, int pitch) {
  for (int first = 0; first < n_fft; first += kLanes) {
    Vec block[kLanes];
    if (first + kLanes <= n_fft) {
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = fft.sample(work, first + i);
    } else {
      for (int i = 0; i < kLanes; ++i) block[i] = fft.sample(work, std::min(first + i, n_fft - 1));
    }
    transpose(block);
    const Vec taps = load(window + first);
    DCF_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) store(rows + lane * pitch + first, block[lane] * taps);
  }
}

// The gradient at each position of the padded clips. The padding's share waits in margins of its own, so that
// threads never add to one sample.
class PaddedGradient {
 public:
  PaddedGradient(const LogMel& op, float* samples)
      : op_(op),
        samples_(samples),
        left_(-op.start),
        right_(std::max<int64_t>(op.padding + op.start, 0)),
        margins_(op.pad_mode == PadMode::constant ? 0 : op.clips * (left_ + right_)) {}

  void clear(int64_t clip, int64_t begin, int64_t end) {
    float* samples = samples_ + clip * op_.samples;
    std::fill(samples + std::clamp<int64_t>(begin, 0, op_.samples),
              samples + std::clamp<int64_t>(end, 0, op_.samples), 0);
  }

  // Adds values[position - origin] at each position in [begin, end).
  void add(int64_t clip, int64_t begin, int64_t end, const float* values, int64_t origin) {
    const auto add_within = [&](int64_t low, int64_t high, float* target) {
      const int64_t last = std::min(end, high);
      for (int64_t i = std::max(begin, low); i < last; ++i) target[i - low] += values[i - origin];
    };
    const int64_t length = op_.length_of(clip);
    add_within(0, length, samples_ + clip * op_.samples);
    if (margins_.empty()) return;
    add_within(-left_, 0, margin(clip));
    add_within(length, length + right_, margin(clip) + left_);
  }

  void fold_margins(int64_t clip) {
    const int64_t length = op_.length_of(clip);
    if (margins_.empty() || length == 0) return;
    float* samples = samples_ + clip * op_.samples;
    for (int64_t i = 0; i < left_ + right_; ++i) {
      samples[padded_index(i - left_ + (i < left_ ? 0 : length), length, op_.pad_mode)] += margin(clip)[i];
    }
  }

 private:
  float* margin(int64_t clip) { return margins_.data() + clip * (left_ + right_); }

  const LogMel& op_;
  float* samples_;
  int64_t left_, right_;
  std::vector<float> margins_;
};

}  // namespace

void logmel_backward(const LogMel& op, const FeatureView& grad_out, float* grad_waveform, const Queue&) {
  const FrameFft& fft = cached_fft<FrameFft>(op.n_fft);
  const int parts = frame_parts(op);
  const int width = round_up(op.width(), kLanes), pitch = round_up(op.n_fft, kLanes) + kLanes;
  const FrameWorkspaces workspaces(op, parts, fft.workspace(), width + fft.workspace());
  prefer_huge_pages(grad_waveform, op.clips * op.samples);
  PaddedGradient gradient(op, grad_waveform);

  // A thread owns the positions from its first frame's start to the next thread's. It repeats the earlier
  // frames that reach into them, so every sum has one order, whatever the number of threads.
  parallel_for(op.clips * op.frames, parts, [&](int part, int64_t begin, int64_t end) {
    const auto boundary = [&](int64_t clip, int64_t index) {
      const int64_t frame = index - clip * op.frames;
      return frame <= 0 ? op.start : frame >= op.frames ? INT64_MAX : op.start + frame * op.hop;
    };
    const FrameWorkspace work = workspaces.prepare(part, fft.window_scale());
    Vec *grad = work.extra, *adjoint = grad + width;
    const int64_t repeated = std::min(begin % op.frames, (op.frame_length - 1) / op.hop);
    for (int64_t clip = begin / op.frames; clip * op.frames < end; ++clip) {
      gradient.clear(clip, boundary(clip, begin), boundary(clip, end));
    }
    FrameReader reader(op, begin - repeated, end, work.staging);
    for (FrameGroup group; reader.next(group);) {
      if (!op.is_complex()) {
        prepare_frames(op, group, work.prepared);
        fft.forward<false>(group.samples, work.window, work.spectrum, group.upcoming);
      }
      read_frames(group, grad_out, op.width(), grad);
      differentiate_bins(op, fft.bin_slots(), work.spectrum, grad, adjoint);
      fft.adjoint(work.spectrum, adjoint);
      unpack_frames(fft, op.n_fft, work.window, adjoint, work.staging, pitch);
      for (int lane = 0; lane < group.count; ++lane) {
        const int64_t clip = group.clip[lane], origin = op.start + group.frame[lane] * op.hop;
        float* row = work.staging + lane * pitch;
        if (op.preparation.enabled) differentiate_preparation(op, row);
        gradient.add(clip, std::max(origin, boundary(clip, begin)),
                     std::min(origin + op.frame_length, boundary(clip, end)), row, origin);
      }
    }
  });
  parallel_for(op.clips, std::min<int64_t>(parts, op.clips), [&](int, int64_t begin, int64_t end) {
    for (int64_t clip = begin; clip < end; ++clip) gradient.fold_margins(clip);
  });
}

}  // namespace dcf
