// Memory-bound passes over a channels-last map. A thread keeps the same few channels throughout, so their
// parameters stay in registers, and handles four pixels at a time, so enough loads are in flight.
//
// Consecutive passes walk the map in opposite directions: each starts on what the last one left in L2.
#include "common/bn_relu_pool.h"

#include "cuda/channel_sums.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 256;

// A block is kColumns packets of N channels by kRows pixels. The grid is `parts` blocks per channel tile.
template <int N>
struct Tiling {
  static constexpr int kColumns = N == 1 ? kWarp : 8, kRows = kThreads / kColumns, kChannels = kColumns * N;
  static constexpr size_t kSumBytes = kThreads / kWarp * kChannels * sizeof(SumPair);
  int tiles, parts;

  DCF_DEVICE int part() const { return blockIdx.x / tiles; }
  DCF_DEVICE int64_t first_channel() const { return int64_t{blockIdx.x % tiles} * kChannels; }
  DCF_DEVICE int64_t channel() const { return first_channel() + threadIdx.x % kColumns * N; }
};

// Four pixels: a pooling window or, without pooling, every kRows-th of a block's run of pixels.
struct Quad {
  int64_t offsets[4], pooled_offset;
  bool present[4];
};

template <int N, Pool P>
DCF_INLINE int64_t step_count(const MapShape& shape) {
  const int64_t windows = shape.batch * ceil_div(shape.height, 2) * ceil_div(shape.width, 2);
  return ceil_div(P == Pool::none ? ceil_div(shape.pixels(), 4) : windows, Tiling<N>::kRows);
}

template <int N, Pool P, bool Descending, class Body>
DCF_DEVICE void for_each_quad(const MapShape& shape, const Tiling<N>& tiling, const Body& body) {
  constexpr int kRows = Tiling<N>::kRows;
  const int row = threadIdx.x / Tiling<N>::kColumns;
  const int64_t steps = step_count<N, P>(shape), channel = tiling.channel();
  for (int64_t turn = tiling.part(); turn < steps; turn += tiling.parts) {
    const int64_t step = Descending ? steps - 1 - turn : turn;
    Quad quad;
    if constexpr (P == Pool::none) {
      DCF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t pixel = (step * 4 + i) * kRows + row;
        quad.offsets[i] = pixel * shape.channels + channel;
        quad.present[i] = pixel < shape.pixels();
      }
    } else {
      const uint64_t window = step * kRows + row;
      const uint64_t across = ceil_div(shape.width, 2), down = ceil_div(shape.height, 2);
      const uint64_t line = window / across;
      const int64_t clip = line / down, h = line - clip * down, w = window - line * across;
      const int64_t corner = (clip * shape.height + 2 * h) * shape.width + 2 * w;
      quad.pooled_offset =
          ((clip * (shape.height / 2) + h) * (shape.width / 2) + w) * shape.channels + channel;
      DCF_UNROLL
      for (int i = 0; i < 4; ++i) {
        quad.offsets[i] = (corner + i / 2 * shape.width + i % 2) * shape.channels + channel;
        quad.present[i] = clip < shape.batch && 2 * h + i / 2 < shape.height && 2 * w + i % 2 < shape.width;
      }
    }
    body(quad);
  }
}

template <class T, int N>
struct QuadValues {
  Loaded<T, N> packets[4];

  QuadValues() = default;
  DCF_DEVICE QuadValues(const void* map, const Quad& quad) {
    DCF_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (quad.present[i]) packets[i].load(static_cast<const T*>(map) + quad.offsets[i]);
    }
  }
  DCF_DEVICE float operator()(int pixel, int channel) const { return packets[pixel][channel]; }
};

template <class T, int N>
DCF_DEVICE void store_quad(void* map, const Quad& quad, const float (&values)[4][N]) {
  DCF_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (quad.present[i]) store_packet(static_cast<T*>(map) + quad.offsets[i], rounded<T>(values[i]));
  }
}

template <int N>
struct ChannelNorms {
  float mean[N], scale[N], bias[N];

  DCF_DEVICE ChannelNorms(const Normalisation& norm, int64_t channel) {
    DCF_UNROLL
    for (int c = 0; c < N; ++c) {
      mean[c] = norm.mean[channel + c];
      scale[c] = norm.scale(channel + c);
      bias[c] = norm.bias[channel + c];
    }
  }
  DCF_DEVICE float operator()(float y, int c) const { return fmaf(y - mean[c], scale[c], bias[c]); }
};

template <int N>
DCF_DEVICE void store_block_sums(SumPair (&sums)[N], const Tiling<N>& tiling, int64_t channels,
                                 const PartialSums& partials) {
  constexpr int kColumns = Tiling<N>::kColumns, kChannels = Tiling<N>::kChannels;
  SumPair* of_warps = shared_memory<SumPair>();
  const int lane = threadIdx.x % kWarp;
  DCF_UNROLL
  for (int c = 0; c < N; ++c) {
    DCF_UNROLL
    for (int distance = kColumns; distance < kWarp; distance *= 2) {
      sums[c].first += __shfl_xor_sync(kAllLanes, sums[c].first, distance);
      sums[c].second += __shfl_xor_sync(kAllLanes, sums[c].second, distance);
    }
    if (lane < kColumns) of_warps[threadIdx.x / kWarp * kChannels + lane * N + c] = sums[c];
  }
  __syncthreads();
  const int64_t channel = tiling.first_channel() + threadIdx.x;
  if (threadIdx.x >= kChannels || channel >= channels) return;
  SumPair total{};
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    total += of_warps[warp * kChannels + threadIdx.x];
  }
  partials.at(channel, tiling.part()) = total;
}

template <class T, int N>
__global__ __launch_bounds__(kThreads, 3) void statistics_kernel(Tiling<N> tiling, MapShape shape,
                                                                 const T* map, PartialSums partials) {
  ShiftedMoments moments[N];
  int count = 0;
  if (tiling.channel() < shape.channels) {
    for_each_quad<N, Pool::none, false>(shape, tiling, [&](const Quad& quad) {
      const QuadValues<T, N> y(map, quad);
      if (count == 0) {
        DCF_UNROLL
        for (int c = 0; c < N; ++c) moments[c].shift = y(0, c);
      }
      DCF_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (!quad.present[i]) break;
        ++count;
        DCF_UNROLL
        for (int c = 0; c < N; ++c) moments[c].add(y(i, c));
      }
    });
  }
  SumPair sums[N];
  DCF_UNROLL
  for (int c = 0; c < N; ++c) sums[c] = moments[c].unshifted(count);
  store_block_sums(sums, tiling, shape.channels, partials);
}

template <class T, int N, Pool P, bool Residual>
__global__ __launch_bounds__(kThreads, 2) void forward_kernel(Tiling<N> tiling, BnReluPool op,
                                                              const void* residual, void* out) {
  if (tiling.channel() >= op.shape.channels) return;
  const ChannelNorms<N> normalise(op.norm, tiling.channel());
  for_each_quad<N, P, true>(op.shape, tiling, [&](const Quad& quad) {
    if (P != Pool::none && !quad.present[3]) return;
    const QuadValues<T, N> y(op.y, quad);
    const auto added = Residual ? QuadValues<T, N>(residual, quad) : QuadValues<T, N>();
    float values[4][N], pooled[N];
    DCF_UNROLL
    for (int c = 0; c < N; ++c) {
      DCF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float value = Residual ? normalise(y(i, c), c) + added(i, c) : normalise(y(i, c), c);
        values[i][c] = op.relu ? relu(value) : value;
      }
      pooled[c] = pool_window(P, {values[0][c], values[1][c], values[2][c], values[3][c]});
    }
    if constexpr (P == Pool::none) {
      store_quad<T>(out, quad, values);
    } else {
      store_packet(static_cast<T*>(out) + quad.pooled_offset, rounded<T>(pooled));
    }
  });
}

// Recomputes ReLU and the pool's choice, and calls use(pixel, channel, y - mean, g) for the whole quad,
// where g is the gradient at batch norm's output: zero for pixels that are absent or that pooling dropped.
template <class T, int N, Pool P, bool Residual, class Use>
DCF_DEVICE void for_each_gradient(const BnReluPool& op, const BnReluPoolGradients& gradients,
                                  const ChannelNorms<N>& normalise, const Quad& quad, const Use& use) {
  const QuadValues<T, N> y(op.y, quad);
  QuadValues<T, N> upstream, out;
  if constexpr (P == Pool::none) {
    upstream = {gradients.grad_out, quad};
    if (Residual) out = {gradients.out, quad};
  } else if (quad.present[3]) {
    upstream.packets[0].load(static_cast<const T*>(gradients.grad_out) + quad.pooled_offset);
  }
  DCF_UNROLL
  for (int c = 0; c < N; ++c) {
    float activations[4], shares[4];
    DCF_UNROLL
    for (int i = 0; i < 4; ++i) {
      activations[i] = Residual ? out(i, c) : normalise(y(i, c), c);
      shares[i] = upstream(i, c);
    }
    // ReLU keeps the order of what it lets through, so the pool's choice can be made before it.
    if constexpr (P != Pool::none) unpool_gradient(P, activations, upstream(0, c), shares);
    DCF_UNROLL
    for (int i = 0; i < 4; ++i) {
      use(i, c, y(i, c) - normalise.mean[c], op.relu ? relu_gradient(activations[i], shares[i]) : shares[i]);
    }
  }
}

// With a residual it also writes that one's gradient, which is g itself.
template <class T, int N, Pool P, bool Residual>
__global__ __launch_bounds__(kThreads, 2) void gradient_sums_kernel(Tiling<N> tiling, BnReluPool op,
                                                                    BnReluPoolGradients gradients,
                                                                    PartialSums partials) {
  float plain[N] = {}, weighted[N] = {};
  if (tiling.channel() < op.shape.channels) {
    const ChannelNorms<N> normalise(op.norm, tiling.channel());
    for_each_quad<N, P, true>(op.shape, tiling, [&](const Quad& quad) {
      float passed[4][N];
      for_each_gradient<T, N, P, Residual>(op, gradients, normalise, quad,
                                           [&](int i, int c, float centred, float g) {
                                             passed[i][c] = g;
                                             plain[c] += g;
                                             weighted[c] += g * centred;
                                           });
      if (Residual) store_quad<T>(gradients.grad_residual, quad, passed);
    });
  }
  SumPair sums[N];
  DCF_UNROLL
  for (int c = 0; c < N; ++c) sums[c] = {plain[c], weighted[c]};
  store_block_sums(sums, tiling, op.shape.channels, partials);
}

struct RecordGradients {
  Normalisation norm;
  float *grad_weight, *grad_bias;

  DCF_DEVICE void operator()(int64_t channel, SumPair total) const {
    grad_bias[channel] = static_cast<float>(total.first);
    grad_weight[channel] = static_cast<float>(total.second * norm.inverse_std(channel));
  }
};

template <class T, int N, Pool P>
__global__ __launch_bounds__(kThreads, 2) void input_gradient_kernel(Tiling<N> tiling, BnReluPool op,
                                                                     BnReluPoolGradients gradients) {
  const int64_t channel = tiling.channel();
  if (channel >= op.shape.channels) return;
  const ChannelNorms<N> normalise(op.norm, channel);
  MomentGradient through_moments[N];
  if (gradients.batch_statistics) {
    DCF_UNROLL
    for (int c = 0; c < N; ++c) {
      through_moments[c] = {op.norm, channel + c, gradients.grad_weight[channel + c],
                            gradients.grad_bias[channel + c], op.shape.pixels()};
    }
  }
  for_each_quad<N, P, false>(op.shape, tiling, [&](const Quad& quad) {
    float grad_y[4][N];
    for_each_gradient<T, N, P, false>(
        op, gradients, normalise, quad, [&](int i, int c, float centred, float g) {
          grad_y[i][c] =
              normalise.scale[c] * g + (through_moments[c].slope * centred + through_moments[c].offset);
        });
    store_quad<T>(gradients.grad_y, quad, grad_y);
  });
}

// As many blocks as the device holds at once, or fewer for a small map.
template <int N, Pool P, class Kernel>
Tiling<N> plan(Kernel kernel, const MapShape& shape, const Queue& queue) {
  const int tiles = ceil_div(shape.channels, Tiling<N>::kChannels);
  const int blocks = resident_blocks(kernel, kThreads, Tiling<N>::kSumBytes, queue);
  return {tiles, static_cast<int>(std::clamp<int64_t>(blocks / tiles, 1, step_count<N, P>(shape)))};
}

// Calls body.operator()<T, N, P, Residual>(), with 16-byte packets when the channels and maps allow them.
template <class Body>
void dispatch(const MapShape& shape, DType dtype, Pool pool, bool residual,
              std::initializer_list<const void*> maps, const Body& body) {
  with_float_type(dtype, [&]<class T>(T) {
    constexpr int kWide = 16 / sizeof(T);
    bool wide = shape.channels % kWide == 0;
    for (const void* map : maps) wide = wide && is_aligned(map, 16);
    with_constant<kWide, 1>(wide ? kWide : 1, [&]<int N>(std::integral_constant<int, N>) {
      if (residual) return body.template operator()<T, N, Pool::none, true>();
      if (pool == Pool::none) return body.template operator()<T, N, Pool::none, false>();
      if (pool == Pool::max) return body.template operator()<T, N, Pool::max, false>();
      body.template operator()<T, N, Pool::average, false>();
    });
  });
}

}  // namespace

void bn_statistics(const MapShape& shape, DType dtype, const void* y, const Statistics& statistics,
                   const Queue& queue) {
  dispatch(shape, dtype, Pool::none, false, {y}, [&]<class T, int N, Pool, bool>() {
    const auto tiling = plan<N, Pool::none>(statistics_kernel<T, N>, shape, queue);
    const auto partials = PartialSums::allocate(shape.channels, tiling.parts, queue);
    launch(statistics_kernel<T, N>, tiling.tiles * tiling.parts, kThreads, tiling.kSumBytes, queue, tiling,
           shape, static_cast<const T*>(y), partials);
    finish_sums(partials, shape.channels, RecordMoments{statistics, double(shape.pixels())}, queue);
  });
}

void bn_relu_pool_forward(const BnReluPool& op, const void* residual, void* out, const Queue& queue) {
  dispatch(op.shape, op.dtype, op.pool, residual, {op.y, residual, out},
           [&]<class T, int N, Pool P, bool Residual>() {
             const auto tiling = plan<N, P>(forward_kernel<T, N, P, Residual>, op.shape, queue);
             launch(forward_kernel<T, N, P, Residual>, tiling.tiles * tiling.parts, kThreads, 0, queue,
                    tiling, op, residual, out);
           });
}

void bn_relu_pool_backward(const BnReluPool& op, const BnReluPoolGradients& gradients, const Queue& queue) {
  const std::initializer_list<const void*> maps = {op.y, gradients.grad_out, gradients.out, gradients.grad_y,
                                                   gradients.grad_residual};
  dispatch(op.shape, op.dtype, op.pool, gradients.out, maps, [&]<class T, int N, Pool P, bool Residual>() {
    auto tiling = plan<N, P>(gradient_sums_kernel<T, N, P, Residual>, op.shape, queue);
    const auto partials = PartialSums::allocate(op.shape.channels, tiling.parts, queue);
    launch(gradient_sums_kernel<T, N, P, Residual>, tiling.tiles * tiling.parts, kThreads, tiling.kSumBytes,
           queue, tiling, op, gradients, partials);
    finish_sums(partials, op.shape.channels,
                RecordGradients{op.norm, gradients.grad_weight, gradients.grad_bias}, queue);
    const auto [unit, rest] = Residual ? before_residual(op, gradients) : std::pair{op, gradients};
    tiling = plan<N, P>(input_gradient_kernel<T, N, P>, op.shape, queue);
    launch(input_gradient_kernel<T, N, P>, tiling.tiles * tiling.parts, kThreads, 0, queue, tiling, unit,
           rest);
  });
}

}  // namespace dcf
