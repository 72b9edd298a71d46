#include <cmath>

#include "common/logmel_finish.h"
#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kValuesPerPiece = 8 * kThreads;

// Each clip is cut into equal pieces, and a block takes one.
struct Pieces {
  int64_t per_clip, length;

  DCF_DEVICE int64_t clip() const { return blockIdx.x / per_clip; }

  template <class Body>
  DCF_DEVICE void for_each_value(const LogMelFinish& op, const Body& body) const {
    const int64_t begin = blockIdx.x % per_clip * length, end = min(begin + length, op.frames * op.mels);
    for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) body(i);
  }
};

DCF_DEVICE float warp_peak(float peak) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  }
  return peak;
}

DCF_DEVICE float block_peak(float peak) {
  float* peaks = shared_memory<float>();
  peak = warp_peak(peak);
  if (threadIdx.x % kWarp == 0) peaks[threadIdx.x / kWarp] = peak;
  __syncthreads();
  return warp_peak(peaks[threadIdx.x % (kThreads / kWarp)]);
}

__global__ void find_peaks(LogMelFinish op, Pieces pieces, float* peaks) {
  const float* values = op.map(pieces.clip(), 0);
  float peak = -INFINITY;
  pieces.for_each_value(op, [&](int64_t i) { peak = fmaxf(peak, values[i]); });
  peak = block_peak(peak);
  if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

__global__ void limit_range(LogMelFinish op, Pieces pieces, const float* peaks) {
  const bool has_piece = threadIdx.x < pieces.per_clip;
  const float floor =
      block_peak(has_piece ? peaks[pieces.clip() * pieces.per_clip + threadIdx.x] : -INFINITY) - op.range;
  float* values = op.map(pieces.clip(), 0);
  pieces.for_each_value(op, [&](int64_t i) {
    if (values[i] < floor) values[i] = floor;
  });
}

__global__ void write_deltas(LogMelFinish op, Pieces pieces, int channel) {
  const int64_t clip = pieces.clip();
  const float* source = op.map(clip, channel - 1);
  pieces.for_each_value(op, [&](int64_t i) {
    const int64_t frame = i / op.mels, mel = i - frame * op.mels;
    op.map(clip, channel)[i] =
        op.delta<float>(clip, frame, [&](int64_t t) { return source[t * op.mels + mel]; });
  });
}

}  // namespace

void logmel_finish(const LogMelFinish& op, const Queue& queue) {
  const int64_t values = op.frames * op.mels;
  // At most one piece for each thread of limit_range.
  const int64_t per_clip = std::min<int64_t>(ceil_div(values, kValuesPerPiece), kThreads);
  const Pieces pieces{per_clip, ceil_div(values, per_clip)};
  const dim3 grid(op.clips * per_clip);
  if (op.range >= 0) {
    constexpr size_t kShared = kThreads / kWarp * sizeof(float);
    float* peaks = queue.scratch<float>(grid.x);
    launch(find_peaks, grid, kThreads, kShared, queue, op, pieces, peaks);
    launch(limit_range, grid, kThreads, kShared, queue, op, pieces, peaks);
  }
  for (int channel = 1; channel < op.channels; ++channel) {
    launch(write_deltas, grid, kThreads, 0, queue, op, pieces, channel);
  }
}

}  // namespace dcf
