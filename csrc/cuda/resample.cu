// Resampling as sums of products. A thread keeps a few neighbouring outputs of a few periods in registers.
#include "common/resample.h"
#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 128, kOutputs = 4, kPeriods = 4;
constexpr int kThreadsInBand = kBandOutputs / kOutputs;
constexpr int64_t kMostBlocks = 1 << 20;

DCF_DEVICE int64_t first_item() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
DCF_DEVICE int64_t item_step() { return int64_t{gridDim.x} * kThreads; }
unsigned block_count(int64_t items) { return std::min(ceil_div(items, kThreads), kMostBlocks); }

// `first` is the first period's first input. Unless `Inside`, some inputs lie outside the row.
template <bool Inside>
DCF_DEVICE void add_products(const Resampling& op, const ResampleBands& bands, const float* row,
                             int64_t first, const float* weights, float (&sums)[kPeriods][kOutputs]) {
  for (int tap = 0; tap < bands.taps; ++tap, weights += kBandOutputs) {
    const auto factors = load_packet<kOutputs>(weights);
    DCF_UNROLL
    for (int period = 0; period < kPeriods; ++period) {
      const int64_t index = first + period * bands.down + tap;
      const float sample = Inside || (index >= 0 && index < op.samples) ? __ldg(row + index) : 0.0f;
      DCF_UNROLL
      for (int i = 0; i < kOutputs; ++i) sums[period][i] += factors[i] * sample;
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    resample_kernel(Resampling op, ResampleBands bands, int64_t tiles) {
  const int width = bands.size() * kThreadsInBand;
  for (int64_t item = first_item(); item < op.rows * tiles * width; item += item_step()) {
    const int column = item % width, band = column / kThreadsInBand;
    const int64_t row = item / width / tiles, first_period = item / width % tiles * kPeriods;
    const int64_t first = op.start + first_period * bands.down + bands.first(band);
    const float* samples = op.input + row * op.input_stride;
    const float* weights =
        bands.weights + int64_t{band} * bands.taps * kBandOutputs + column % kThreadsInBand * kOutputs;
    float sums[kPeriods][kOutputs] = {};
    if (first >= 0 && first + (kPeriods - 1) * bands.down + bands.taps <= op.samples) {
      add_products<true>(op, bands, samples, first, weights, sums);
    } else {
      add_products<false>(op, bands, samples, first, weights, sums);
    }
    DCF_UNROLL
    for (int period = 0; period < kPeriods; ++period) {
      DCF_UNROLL
      for (int i = 0; i < kOutputs; ++i) {
        const int phase = column * kOutputs + i;
        const int64_t index = (first_period + period) * bands.up + phase;
        if (phase < bands.up && index < op.count) op.output[row * op.output_stride + index] = sums[period][i];
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    resample_head_kernel(Resampling op, ResampleHead head, int inputs, int outputs) {
  for (int64_t item = first_item(); item < op.rows * outputs; item += item_step()) {
    const int64_t row = item / outputs, index = item % outputs;
    const float* samples = op.input + row * op.input_stride;
    float sum = 0;
    for (int i = 0; i < inputs; ++i) sum += head.weights[int64_t{i} * head.outputs + index] * samples[i];
    op.output[row * op.output_stride + index] += sum;
  }
}

}  // namespace

void resample_bands(const Resampling& op, const ResampleBands& bands, const Queue& queue) {
  if (!is_aligned(bands.weights, sizeof(float) * kOutputs)) {
    throw std::invalid_argument("the weights are not aligned");
  }
  const int64_t tiles = ceil_div(op.count, int64_t{kPeriods} * bands.up);
  launch(resample_kernel, block_count(op.rows * tiles * bands.size() * kThreadsInBand), kThreads, 0, queue,
         op, bands, tiles);
}

void add_resample_head(const Resampling& op, const ResampleHead& head, const Queue& queue) {
  const int inputs = std::min<int64_t>(head.inputs, op.samples);
  const int outputs = std::min<int64_t>(head.outputs, op.count);
  launch(resample_head_kernel, block_count(op.rows * outputs), kThreads, 0, queue, op, head, inputs, outputs);
}

}  // namespace dcf
