// One kernel finds each frame's gradient. A second gathers them for each sample, so no sum needs an atomic.
#include "cuda/logmel_frames.cuh"
#include "cuda/logmel_preparation.h"

namespace dcf {
namespace {

constexpr int kGatherThreads = 256;

// `frame_gradients` is (clips * frames, n_fft).
template <bool Overflow>
__global__ void __launch_bounds__(kFrameThreads, 2)
    frames_kernel(LogMel op, FrameLayout layout, FeatureView grad_out, float* frame_gradients) {
  const int size = layout.size;
  const bool is_even = size != op.n_fft;
  for_each_frame<Overflow>(op, layout, [&](FrameRow& row) {
    const auto grad = [&](int i) {
      return row.is_own ? grad_out.frame(row.clip, row.frame)[i * grad_out.value_stride] : 0.0f;
    };
    if (!op.is_complex()) {
      for_each_bin(op, row, size, [&](int k, Complex<float> bin) {
        row.current.set(k, bin);
        row.spare.floats()[k] = raised(norm(bin), op.power);
      });
      close_for_filters(row.spare.floats(), op.bins());
      __syncthreads();
    }
    const float* levels = row.spare.floats();
    if (op.filters.bands) {
      row.share(op.filters.size, [&](int i) {
        row.extra[i] =
            grad(i) * (op.log.enabled ? compressed_slope(filtered(op.filters, i, levels), op.log) : 1.0f);
      });
      close_for_filters(row.extra, op.filters.size);
      __syncthreads();
    }
    const auto conjugate_gradient = [&](int k) -> Complex<float> {
      if (op.is_complex()) return {grad(2 * k), -grad(2 * k + 1)};
      const Complex<float> bin = row.current.get(k);
      const float grad_level = op.filters.bands ? filtered(op.transposed, k, row.extra)
                                                : grad(k) * compressed_slope(levels[k], op.log);
      return scaled(conj(bin), grad_level * raised_slope(norm(bin), op.power));
    };
    if (is_even) {
      row.share(size / 2 + 1, [&](int k) {
        Complex<float> low = conjugate_gradient(k), high = conjugate_gradient(size - k);
        merge_real(low, high, twiddle(op, k), k == 0);
        row.current.set(size - k, high);
        row.current.set(k, low);
      });
    } else {
      row.share(size,
                [&](int k) { row.current.set(k, k < op.bins() ? conjugate_gradient(k) : Complex<float>{}); });
    }
    transform(op, row, size);
    if (!row.is_own) return;
    row.share(op.n_fft, [&](int n) {
      const Complex<float> pair = row.current.get(is_even ? n / 2 : n);
      const float sample = !is_even ? pair.re : n % 2 ? -pair.im / 2 : pair.re / 2;
      frame_gradients[row.index * op.n_fft + n] = sample * __ldg(op.window + n);
    });
  });
}

// The sum over the positions of the padded clip that read `sample`, and over the frames that hold each.
DCF_DEVICE float gathered(const LogMel& op, const float* frame_gradients, int64_t length, int64_t sample) {
  const int64_t frames = op.frames_in(length), end = op.start + (frames - 1) * op.hop + op.n_fft;
  float sum = 0;
  const auto add = [&](int64_t position) {
    const int64_t offset = position - op.start;
    for (int64_t frame = min(offset / op.hop, frames - 1); frame >= 0 && offset - frame * op.hop < op.n_fft;
         --frame) {
      sum += frame_gradients[frame * op.n_fft + offset - frame * op.hop];
    }
  };
  const auto add_every = [&](int64_t step, int64_t first, int64_t limit) {
    for (int64_t position = first; position < limit; position += step) add(position);
  };
  const int64_t margin = max(-op.start, end - length);
  if (op.pad_mode == PadMode::constant || (sample > margin && sample < length - 1 - margin)) {
    add(sample);
  } else if (op.pad_mode == PadMode::edge) {
    add_every(1, sample == 0 ? op.start : sample, sample == length - 1 ? end : sample + 1);
  } else {
    const int64_t period = padding_period(length, op.pad_mode);
    const int64_t mirrored = period - sample - (op.pad_mode == PadMode::symmetric);
    add_every(period, op.start + (sample - op.start) % period, end);
    if (mirrored >= length && mirrored < period)
      add_every(period, op.start + (mirrored - op.start) % period, end);
  }
  return sum;
}

__global__ void __launch_bounds__(kGatherThreads)
    gather_kernel(LogMel op, const float* frame_gradients, float* grad_waveform) {
  const int64_t index = int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  if (index >= op.clips * op.samples) return;
  const int64_t clip = index / op.samples, sample = index - clip * op.samples, length = op.length_of(clip);
  grad_waveform[index] =
      sample < length ? gathered(op, frame_gradients + clip * op.frames * op.n_fft, length, sample) : 0.0f;
}

}  // namespace

void logmel_backward(const LogMel& op, const FeatureView& grad_out, float* grad_waveform,
                     const Queue& queue) {
  float* frame_gradients = queue.scratch<float>(op.clips * op.frames * op.n_fft);
  const int filter_floats = op.filters.bands ? op.filters.size + 3 : 0;
  launch_frames(frames_kernel<false>, frames_kernel<true>,
                op.preparation.enabled ? on_prepared_frames(op, queue) : op, filter_floats, queue, grad_out,
                frame_gradients);
  if (op.preparation.enabled) differentiate_preparation(op, frame_gradients, queue);
  launch(gather_kernel, ceil_div(op.clips * op.samples, kGatherThreads), kGatherThreads, 0, queue, op,
         frame_gradients, grad_waveform);
}

}  // namespace dcf
