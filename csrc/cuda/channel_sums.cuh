// Per-channel sums over a whole map. Each block leaves a partial sum, and a second kernel adds them in a
// fixed order: without atomics, results repeat bit for bit.
#pragma once

#include "common/batch_norm.h"
#include "cuda/device.cuh"

namespace dcf {

struct alignas(16) SumPair {
  double first, second;

  DCF_DEVICE void operator+=(const SumPair& other) {
    first += other.first;
    second += other.second;
  }
};

// Values are summed in float32 as distances from a nearby value, which survives a large mean.
struct ShiftedMoments {
  float shift = 0, sum = 0, squares = 0;

  DCF_DEVICE void add(float value) {
    sum += value - shift;
    squares += (value - shift) * (value - shift);
  }

  // The plain sum, and sum of squares, of the `count` values added.
  DCF_DEVICE SumPair unshifted(double count) const {
    const double base = shift;
    return {sum + count * base, squares + base * (2.0 * sum + count * base)};
  }
};

// (channels, parts)
struct PartialSums {
  SumPair* values;
  int parts;

  static PartialSums allocate(int64_t channels, int parts, const Queue& queue) {
    return {queue.scratch<SumPair>(channels * parts), parts};
  }
  DCF_DEVICE SumPair& at(int64_t channel, int part) const { return values[channel * parts + part]; }
};

constexpr int kTotalThreads = 128;

// One warp per channel.
template <class Finish>
__global__ void total_kernel(PartialSums partials, int64_t channels, Finish finish) {
  const int64_t channel = (int64_t{blockIdx.x} * kTotalThreads + threadIdx.x) / kWarp;
  if (channel >= channels) return;
  SumPair total{};
#pragma unroll 8
  for (int part = threadIdx.x % kWarp; part < partials.parts; part += kWarp) {
    total += partials.at(channel, part);
  }
  total = {warp_sum(total.first), warp_sum(total.second)};
  if (threadIdx.x % kWarp == 0) finish(channel, total);
}

// Calls finish(channel, total) on the device.
template <class Finish>
void finish_sums(const PartialSums& partials, int64_t channels, const Finish& finish, const Queue& queue) {
  launch(total_kernel<Finish>, ceil_div(channels * kWarp, kTotalThreads), kTotalThreads, 0, queue, partials,
         channels, finish);
}

struct RecordMoments {
  Statistics statistics;
  double count;

  DCF_DEVICE void operator()(int64_t channel, SumPair total) const {
    const double mean = total.first / count;
    statistics.record(channel, mean, total.second / count - mean * mean, count);
  }
};

}  // namespace dcf
