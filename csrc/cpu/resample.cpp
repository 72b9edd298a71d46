// Resampling as sums of products. A band's outputs fill the lanes, and several periods share its weights.
#include "common/resample.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace dcf {
namespace {

constexpr int kBandVectors = kBandOutputs / kLanes;
constexpr int kPeriods = std::min(8, 12 / kBandVectors);  // as many as have their sums in registers
constexpr int64_t kProductsForAThread = 1 << 22;

// Writes up to `count` outputs of kPeriods periods. `input` points at the first period's start.
void run_periods(const ResampleBands& bands, const float* input, float* output, int64_t count) {
  const int64_t up = bands.up, down = bands.down;
  const float* weights = bands.weights;
  for (int band = 0; band < bands.size() && band * kBandOutputs < count; ++band) {
    const float* samples = input + bands.first(band);
    Vec sums[kPeriods][kBandVectors] = {};
    for (const float* end = samples + bands.taps; samples != end; ++samples, weights += kBandOutputs) {
      DCF_UNROLL
      for (int period = 0; period < kPeriods; ++period) {
        DCF_UNROLL
        for (int i = 0; i < kBandVectors; ++i) {
          sums[period][i] += load(weights + i * kLanes) * samples[period * down];
        }
      }
    }
    DCF_UNROLL
    for (int period = 0; period < kPeriods; ++period) {
      DCF_UNROLL
      for (int i = 0; i < kBandVectors; ++i) {
        const int64_t first = period * up + band * kBandOutputs + i * kLanes;
        const int64_t left = std::min(count, (period + 1) * up) - first;
        if (left > 0) store_first(output + first, sums[period][i], std::min<int64_t>(left, kLanes));
      }
    }
  }
}

}  // namespace

void resample_bands(const Resampling& op, const ResampleBands& bands, const Queue&) {
  const int64_t tile_outputs = int64_t{kPeriods} * bands.up, tiles = ceil_div(op.count, tile_outputs);
  const int64_t span =
      int64_t{kPeriods - 1} * bands.down + bands.first(bands.size() - 1) + bands.lead + bands.taps;
  const int parts = part_count(op.rows * tiles, kProductsForAThread / (tile_outputs * bands.taps));
  std::vector<float> edges(parts * span);
  parallel_for(op.rows * tiles, parts, [&](int part, int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item / tiles, tile = item % tiles;
      const int64_t first = op.start + tile * kPeriods * bands.down - bands.lead;
      const float* samples = op.input + row * op.input_stride;
      if (first >= 0 && first + span <= op.samples) {
        samples += first;
      } else {
        float* padded = edges.data() + part * span;
        const int64_t from = std::max<int64_t>(first, 0), to = std::min(first + span, op.samples);
        std::fill_n(padded, span, 0.0f);
        if (from < to) std::copy(samples + from, samples + to, padded + (from - first));
        samples = padded;
      }
      run_periods(bands, samples + bands.lead, op.output + row * op.output_stride + tile * tile_outputs,
                  op.count - tile * tile_outputs);
    }
  });
}

void add_resample_head(const Resampling& op, const ResampleHead& head, const Queue&) {
  const int inputs = std::min<int64_t>(head.inputs, op.samples);
  const int outputs = std::min<int64_t>(head.outputs, op.count);
  for (int64_t row = 0; row < op.rows; ++row) {
    const float* samples = op.input + row * op.input_stride;
    for (int first = 0; first < outputs; first += kLanes) {
      const int count = std::min(kLanes, outputs - first);
      const float* weights = head.weights + first;
      Vec sum{};
      for (int i = 0; i < inputs; ++i, weights += head.outputs)
        sum += load_first(weights, count) * samples[i];
      float* target = op.output + row * op.output_stride + first;
      store_first(target, load_first(target, count) + sum, count);
    }
  }
}

}  // namespace dcf
