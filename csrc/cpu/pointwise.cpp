#include "cpu/pointwise.h"

#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace dcf {
namespace {

// A block of the forward pass has one sum for each lane.
constexpr int kFilters = 4, kPixels = kLanes / kFilters;
constexpr int kRows = 4, kVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kCachedFloats = 1 << 15;
// Filters come from memory: this many rows are read side by side, which the processor's prefetcher follows.
constexpr int64_t kStreams = 16;

// A block that overhangs the last pixel or filter repeats it.
void multiply_pixels(const Pointwise& op, int64_t first_pixel, int64_t first_filter, float* y) {
  const float* filters[kFilters];
  for (int i = 0; i < kFilters; ++i)
    filters[i] = op.filters + std::min(first_filter + i, op.out_channels - 1) * op.in_channels;
  int64_t pixels[kPixels];
  for (int i = 0; i < kPixels; ++i) pixels[i] = std::min(first_pixel + i, op.pixels - 1);
  Vec sums[kLanes] = {};
  const auto add = [&](int64_t channel, const auto& read) __attribute__((always_inline)) {
    Vec weights[kFilters], values[kPixels];
    DCF_UNROLL
    for (int i = 0; i < kFilters; ++i) {
      weights[i] = read(filters[i] + channel);
      __builtin_prefetch(filters[i] + channel + 2 * kFilters * op.in_channels, 0, 2);
    }
    DCF_UNROLL
    for (int i = 0; i < kPixels; ++i) values[i] = read(op.x + pixels[i] * op.in_channels + channel);
    DCF_UNROLL
    for (int i = 0; i < kLanes; ++i) sums[i] += values[i / kFilters] * weights[i % kFilters];
  };
  int64_t channel = 0;
  for (; channel + kLanes <= op.in_channels; channel += kLanes)
    add(channel, [](const float* at) { return load(at); });
  if (const int rest = op.in_channels - channel)
    add(channel, [rest](const float* at) { return load_first(at, rest); });
  float results[kLanes];
  store(results, row_sums(sums));
  for (int i = 0; i < kPixels; ++i) {
    for (int filter = 0; filter < kFilters && first_filter + filter < op.out_channels; ++filter)
      y[pixels[i] * op.out_channels + first_filter + filter] = results[i * kFilters + filter];
  }
}

// result (rows, width) = weights (rows, depth) times source (depth, width).
struct Combination {
  const float* weights;
  int64_t row_stride, depth_stride;
  const float* source;
  float* result;
  int64_t rows, depth, width;
};

struct Range {
  int64_t begin, end;
};

void combine_block(const Combination& op, int64_t first_row, Range depths, int64_t column) {
  int64_t rows[kRows];
  for (int i = 0; i < kRows; ++i) rows[i] = std::min(first_row + i, op.rows - 1);
  Vec sums[kRows * kVectors] = {};
  for (int64_t depth = depths.begin; depth < depths.end; ++depth) {
    const float *weights = op.weights + depth * op.depth_stride,
                *source = op.source + depth * op.width + column;
    DCF_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i] += weights[rows[i / kVectors] * op.row_stride] * load(source + i % kVectors * kLanes);
  }
  auto place = [&](int i) {
    return op.result + rows[i / kVectors] * op.width + column + i % kVectors * kLanes;
  };
  if (depths.begin > 0) {
    DCF_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] += load(place(i));
  }
  DCF_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) store(place(i), sums[i]);
}

// Threads share the longer side of the result.
void combine(const Combination& op, int64_t depth_step) {
  const bool by_rows = op.rows >= op.width;
  const int64_t unit = by_rows ? kRows : kPointwiseChannelStep;
  const int64_t count = ceil_div(by_rows ? op.rows : op.width, unit);
  parallel_for(count, part_count(count), [&](int, int64_t begin, int64_t end) {
    const Range own{begin * unit, end * unit};
    const Range rows = by_rows ? own : Range{0, op.rows}, columns = by_rows ? Range{0, op.width} : own;
    for (int64_t depth = 0; depth < op.depth; depth += depth_step)
      for (int64_t row = rows.begin; row < rows.end; row += kRows)
        for (int64_t column = columns.begin; column < columns.end; column += kVectors * kLanes)
          combine_block(op, row, {depth, std::min(depth + depth_step, op.depth)}, column);
  });
}

}  // namespace

void pointwise_forward(const Pointwise& op, float* y) {
  const int64_t count = ceil_div(op.out_channels, kFilters);
  const int64_t step = ceil_div(kCachedFloats, op.in_channels * kPixels) * kPixels;
  parallel_for(count, part_count(count * op.in_channels * op.pixels, 1 << 13),
               [&](int, int64_t begin, int64_t end) {
                 for (int64_t first = 0; first < op.pixels; first += step)
                   for (int64_t group = begin; group < end; ++group)
                     for (int64_t pixel = first; pixel < std::min(first + step, op.pixels); pixel += kPixels)
                       multiply_pixels(op, pixel, group * kFilters, y);
               });
}

void pointwise_backward(const Pointwise& op, const float* grad_y, float* grad_x, float* grad_filters) {
  const int64_t inputs = op.in_channels, outputs = op.out_channels;
  if (grad_x) combine({grad_y, outputs, 1, op.filters, grad_x, op.pixels, outputs, inputs}, kStreams);
  if (grad_filters) combine({grad_y, 1, outputs, op.x, grad_filters, outputs, op.pixels, inputs}, 64);
}

}  // namespace dcf
