// One warp takes a frame.
#include "cuda/logmel_preparation.h"

#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kFramesPerBlock = 8;

DCF_DEVICE int64_t frame_of_warp() { return int64_t{blockIdx.x} * kFramesPerBlock + threadIdx.x / kWarp; }

template <class Read>
DCF_DEVICE float mean_of_frame(const LogMel& op, const Read& read) {
  if (!op.preparation.removes_dc) return 0;
  float sum = 0;
  for (int n = threadIdx.x % kWarp; n < op.frame_length; n += kWarp) sum += read(n);
  return op.preparation.mean(warp_sum(sum), op.frame_length);
}

__global__ void __launch_bounds__(kFramesPerBlock* kWarp) prepare_kernel(LogMel op, float* frames) {
  const int64_t index = frame_of_warp();
  if (index >= op.clips * op.frames) return;
  const int64_t clip = index / op.frames, frame = index - clip * op.frames, length = op.length_of(clip);
  const int64_t begin = op.start + frame * op.hop;
  const auto prepare = [&](const auto& sample) {
    const float mean = mean_of_frame(op, sample);
    for (int n = threadIdx.x % kWarp; n < op.n_fft; n += kWarp) {
      frames[index * op.n_fft + n] =
          n < op.frame_length ? op.preparation.apply(sample(n), sample(max(n - 1, 0)), mean) : 0.0f;
    }
  };
  const bool is_own = frame < op.frames_in(length);
  if (is_own && op.dtype == DType::float32 && begin >= 0 && begin + op.frame_length <= length) {
    const float* samples =
        static_cast<const float*>(op.waveform) + clip * op.clip_stride + begin * op.sample_stride;
    prepare([&](int n) { return __ldg(samples + n * op.sample_stride); });
  } else {
    prepare([&](int n) { return is_own ? padded_sample(op, clip, begin + n, length) : 0.0f; });
  }
}

__global__ void __launch_bounds__(kFramesPerBlock* kWarp) adjoint_kernel(LogMel op, float* frame_gradients) {
  const int64_t index = frame_of_warp();
  if (index >= op.clips * op.frames) return;
  float* row = frame_gradients + index * op.n_fft;
  const auto read = [&](int n) { return n < op.frame_length ? row[n] : 0.0f; };
  const float mean = mean_of_frame(op, read);
  for (int first = 0; first < op.n_fft; first += kWarp) {
    const int n = first + threadIdx.x % kWarp;
    float gradient = op.preparation.adjoint(read(n), read(n + 1), mean);
    if (n == 0) gradient -= op.preparation.preemphasis * read(0);
    __syncwarp();  // the lane before has read this place
    if (n < op.n_fft) row[n] = n < op.frame_length ? gradient : 0.0f;
  }
}

template <class Kernel>
void launch_warps(Kernel kernel, const LogMel& op, float* rows, const Queue& queue) {
  launch(kernel, ceil_div(op.clips * op.frames, kFramesPerBlock), kFramesPerBlock * kWarp, 0, queue, op,
         rows);
}

}  // namespace

LogMel on_prepared_frames(const LogMel& op, const Queue& queue) {
  float* frames = queue.scratch<float>(op.clips * op.frames * op.n_fft);
  launch_warps(prepare_kernel, op, frames, queue);
  LogMel plain = op;
  plain.preparation = {};
  plain.hop = plain.frame_length = op.n_fft;
  plain.padding = plain.start = 0;
  plain.pad_mode = PadMode::constant;
  plain.waveform = frames;
  plain.dtype = DType::float32;
  plain.samples = plain.clip_stride = op.frames * op.n_fft;
  plain.sample_stride = 1;
  plain.lengths = nullptr;  // frames past a clip's own are zeros
  return plain;
}

void differentiate_preparation(const LogMel& op, float* frame_gradients, const Queue& queue) {
  launch_warps(adjoint_kernel, op, frame_gradients, queue);
}

}  // namespace dcf
