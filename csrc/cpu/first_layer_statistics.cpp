// The first layer's batch statistics, from the mean and covariance of the input's patches.
#include <numeric>

#include "cpu/first_layer.h"

namespace dcf {
namespace {

// Near enough to each input channel's mean that products about it lose nothing.
void estimate_centres(const FirstConvolution& conv, float (&centres)[4]) {
  const int64_t area = conv.shape.height * conv.shape.width, count = conv.shape.pixels();
  const int64_t step = count / 1024 | 1;
  for (int channel = 0; channel < conv.in_channels; ++channel) {
    double sum = 0;
    for (int64_t i = 0; i < count; i += step)
      sum += conv.x[(i / area * conv.in_channels + channel) * area + i % area];
    centres[channel] = static_cast<float>(sum / ceil_div(count, step));
  }
}

// Sums of the patches' taps, then of their products' lower triangle, laid out like PatchMoments.
class PatchSums {
 public:
  static constexpr int kRun = 512, kPitch = kRun + kLanes;

  PatchSums(const PaddedInput& input, float* buffer, double* sums)
      : input_(input), taps_(input.tap_offsets.size()), buffer_(buffer), sums_(sums) {}

  void add(const float* x, int64_t columns) {
    for_each_vector(columns, [&](int64_t column, int lanes) {
      for (int tap = 0; tap < taps_; ++tap) {
        store(buffer_ + tap * kPitch + filled_, load_first(x + input_.tap_offsets[tap] + column, lanes));
      }
      filled_ += kLanes;
      if (filled_ == kRun) flush();
    });
  }

  void flush() {
    for (int tap = 0; tap < taps_; ++tap) {
      const float* row = buffer_ + tap * kPitch;
      for (int first = 0; first <= tap; first += 4) {
        Vec plain{}, products[4]{};
        const float* others[4];
        for (int i = 0; i < 4; ++i) others[i] = buffer_ + std::min(first + i, tap) * kPitch;
        for (int pixel = 0; pixel < filled_; pixel += kLanes) {
          const Vec value = load(row + pixel);
          plain += value;
          DCF_UNROLL
          for (int i = 0; i < 4; ++i) products[i] += value * load(others[i] + pixel);
        }
        if (first == 0) sums_[tap] += lane_sum(plain);
        for (int i = 0; i < 4 && first + i <= tap; ++i) {
          sums_[(1 + tap) * taps_ + first + i] += lane_sum(products[i]);
        }
      }
    }
    filled_ = 0;
  }

 private:
  const PaddedInput& input_;
  int taps_, filled_ = 0;
  float* buffer_;
  double* sums_;
};

}  // namespace

void first_layer_statistics(const FirstConvolution& conv, double* moments, const Statistics& statistics,
                            const Queue& queue) {
  float centres[4]{};
  estimate_centres(conv, centres);
  const PaddedInput input(conv, centres, queue);
  const int taps = conv.taps(), values = (1 + taps) * taps;
  const int64_t rows = conv.shape.batch * conv.shape.height;
  const int parts = part_count(rows, 4096 / conv.shape.width);
  float* buffers = queue.scratch<float>(parts * taps * PatchSums::kPitch);
  std::vector<double> sums(parts * values);
  parallel_for(rows, parts, [&](int part, int64_t begin, int64_t end) {
    PatchSums patches(input, buffers + part * taps * PatchSums::kPitch, &sums[part * values]);
    for (int64_t row = begin; row < end; ++row) {
      patches.add(input.at(row / conv.shape.height, row % conv.shape.height, 0), conv.shape.width);
    }
    patches.flush();
  });

  const double count = conv.shape.pixels();
  for (int i = values; i < parts * values; ++i) sums[i % values] += sums[i];
  for (int tap = 0; tap < taps; ++tap) {
    moments[tap] = sums[tap] / count + centres[tap / (conv.size * conv.size)];
    for (int other = 0; other <= tap; ++other) {
      moments[(1 + tap) * taps + other] = moments[(1 + other) * taps + tap] =
          (sums[(1 + tap) * taps + other] - sums[tap] * sums[other] / count) / count;
    }
  }
  const PatchMoments patches{moments, taps};
  for (int64_t channel = 0; channel < conv.shape.channels; ++channel) {
    const float* filter = conv.filters + channel * taps;
    double variance = 0;
    for (int tap = 0; tap < taps; ++tap) variance += filter[tap] * patches.covariance_times(tap, filter);
    statistics.record(channel, std::inner_product(moments, moments + taps, filter, 0.0), variance, count);
  }
}

}  // namespace dcf
