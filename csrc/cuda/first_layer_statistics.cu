// The first layer's batch statistics, from the mean and covariance of the input's patches.
#include "cuda/first_layer_tile.cuh"

namespace dcf {
namespace {

constexpr int kWarps = 6;  // the pairs of patch rows that one 3x3 channel has
constexpr int kThreads = kWarps * kWarp;

// Blocks' sums of every product of two taps, and of every tap.
struct PatchSums {
  double* values;
  int taps, parts;

  DCF_DEVICE double* product(int a, int b) const { return values + (a * taps + b) * parts; }
  DCF_DEVICE double* single(int a) const { return product(taps, a); }
};

// Any sample is near enough to the mean to keep float32 products of differences accurate.
DCF_DEVICE float sample_of(const FirstConvolution& conv, int in_channel) {
  const MapShape& shape = conv.shape;
  return conv.x[(in_channel * shape.height + shape.height / 2) * shape.width + shape.width / 2];
}

// A patch has in_channels * K rows. A warp takes one pair of them, and each lane one row of the tile.
template <int K>
__global__ __launch_bounds__(kThreads) void patch_sums_kernel(FirstConvolution conv, PatchSums sums) {
  using Tile = InputTile<K>;
  float* pixels = shared_memory<float>();
  const int lane = threadIdx.x % kWarp, rows = conv.in_channels * K;
  int first = blockIdx.y * kWarps + threadIdx.x / kWarp, second = 0;
  while (first > second) first -= ++second;  // pair number to first <= second
  const auto row_of = [&](int row) {
    return pixels + row / K * Tile::kFloats + (lane + row % K) * Tile::kPitch;
  };

  double totals[K][K + 1] = {};
  for (int64_t index = blockIdx.x; index < Tile::count(conv.shape); index += gridDim.x) {
    const Tile tile(conv.shape, index);
    tile.template load<kThreads>(conv, [&](int channel) { return sample_of(conv, channel); }, pixels);
    if (second >= rows || lane >= tile.rows) continue;
    float a[Tile::kPitch], b[Tile::kPitch], of_tile[K][K + 1] = {};
    load_row(row_of(first), a);
    load_row(row_of(second), b);
    DCF_UNROLL
    for (int w = 0; w < Tile::kWidth; ++w) {
      if (w >= tile.columns) break;
      DCF_UNROLL
      for (int i = 0; i < K; ++i) {
        DCF_UNROLL
        for (int j = 0; j < K; ++j) of_tile[i][j] += a[w + i] * b[w + j];
        of_tile[i][K] += a[w + i];
      }
    }
    DCF_UNROLL
    for (int i = 0; i < K * (K + 1); ++i)
      totals[i / (K + 1)][i % (K + 1)] += of_tile[i / (K + 1)][i % (K + 1)];
  }
  if (second >= rows) return;
  DCF_UNROLL
  for (int i = 0; i < K; ++i) {
    DCF_UNROLL
    for (int j = 0; j <= K; ++j) {
      const double total = warp_sum(totals[i][j]);
      if (lane == 0 && j < K) sums.product(first * K + i, second * K + j)[blockIdx.x] = total;
      if (lane == 0 && j == K && first == second) sums.single(first * K + i)[blockIdx.x] = total;
    }
  }
}

// One warp per entry of the covariance.
__global__ void patch_moments_kernel(FirstConvolution conv, PatchSums sums, double* moments) {
  const int entry = (blockIdx.x * kThreads + threadIdx.x) / kWarp, taps = sums.taps;
  if (entry >= taps * taps) return;
  const int a = min(entry / taps, entry % taps), b = max(entry / taps, entry % taps);
  double product = 0, mean_a = 0, mean_b = 0;
#pragma unroll 4
  for (int part = threadIdx.x % kWarp; part < sums.parts; part += kWarp) {
    product += sums.product(a, b)[part];
    mean_a += sums.single(a)[part];
    mean_b += sums.single(b)[part];
  }
  const double share = 1.0 / conv.shape.pixels();
  product = warp_sum(product) * share;
  mean_a = warp_sum(mean_a) * share;
  mean_b = warp_sum(mean_b) * share;
  if (threadIdx.x % kWarp) return;
  moments[taps + entry] = product - mean_a * mean_b;
  if (a == b) moments[a] = mean_a + sample_of(conv, a / (conv.size * conv.size));
}

// One warp per channel.
__global__ void channel_moments_kernel(FirstConvolution conv, PatchMoments moments, Statistics statistics) {
  const int64_t channel = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  if (channel >= conv.shape.channels) return;
  const float* filter = conv.filters + channel * moments.taps;
  double mean = 0, variance = 0;
  for (int tap = threadIdx.x % kWarp; tap < moments.taps; tap += kWarp) {
    mean += filter[tap] * moments.mean(tap);
    variance += filter[tap] * moments.covariance_times(tap, filter);
  }
  mean = warp_sum(mean);
  variance = warp_sum(variance);
  if (threadIdx.x % kWarp == 0) statistics.record(channel, mean, variance, conv.shape.pixels());
}

}  // namespace

void first_layer_statistics(const FirstConvolution& conv, double* moments, const Statistics& statistics,
                            const Queue& queue) {
  const int taps = conv.taps(), rows = conv.in_channels * conv.size;
  const int groups = ceil_div(rows * (rows + 1) / 2, kWarps);
  with_constant<3, 5>(conv.size, [&]<int K>(std::integral_constant<int, K>) {
    const size_t bytes = conv.in_channels * InputTile<K>::kFloats * sizeof(float);
    const int blocks = resident_blocks(patch_sums_kernel<K>, kThreads, bytes, queue);
    const int parts = std::clamp<int64_t>(blocks / groups, 1, InputTile<K>::count(conv.shape));
    const PatchSums sums{queue.scratch<double>((taps + 1) * taps * parts), taps, parts};
    launch(patch_sums_kernel<K>, dim3(parts, groups), kThreads, bytes, queue, conv, sums);
    launch(patch_moments_kernel, ceil_div(taps * taps, kWarps), kThreads, 0, queue, conv, sums, moments);
  });
  launch(channel_moments_kernel, ceil_div(conv.shape.channels, kWarps), kThreads, 0, queue, conv,
         PatchMoments{moments, taps}, statistics);
}

}  // namespace dcf
