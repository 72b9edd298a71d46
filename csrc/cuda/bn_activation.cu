// One memory-bound pass. A thread keeps the same few channels throughout, and the curve is a uniform branch.
#include "common/bn_activation.h"

#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 256, kWide = 4;

// The first `rows` * (channels / N) threads each take one packet of every rows-th pixel.
template <class T, int N>
__global__ __launch_bounds__(kThreads, 2) void activation_kernel(BnActivation op, int64_t rows,
                                                                 const T* grad_out, T* out) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x, packets = op.shape.channels / N;
  const int64_t row = thread / packets, channel = (thread - row * packets) * N;
  if (row >= rows) return;
  float mean[N], scale[N], bias[N];
  DCF_UNROLL
  for (int c = 0; c < N; ++c) {
    mean[c] = op.norm.mean[channel + c];
    scale[c] = op.norm.scale(channel + c);
    bias[c] = op.norm.bias[channel + c];
  }
  for (int64_t pixel = row; pixel < op.shape.pixels(); pixel += rows) {
    const int64_t offset = pixel * op.shape.channels + channel;
    Loaded<T, N> y, upstream;
    y.load(static_cast<const T*>(op.y) + offset);
    if (grad_out) upstream.load(grad_out + offset);
    float values[N];
    DCF_UNROLL
    for (int c = 0; c < N; ++c) {
      const float normalised = fmaf(y[c] - mean[c], scale[c], bias[c]);
      const Activated<float> result = activated(op.activation.curve, op.activation.leak, normalised);
      values[c] = grad_out ? upstream[c] * result.slope : result.value;
    }
    store_packet(out + offset, rounded<T>(values));
  }
}

}  // namespace

void bn_activation(const BnActivation& op, const void* grad_out, void* out, const Queue& queue) {
  with_float_type(op.dtype, [&]<class T>(T) {
    bool wide = op.shape.channels % kWide == 0;
    for (const void* map : {op.y, grad_out, static_cast<const void*>(out)})
      wide = wide && is_aligned(map, kWide * sizeof(T));
    with_constant<kWide, 1>(wide ? kWide : 1, [&]<int N>(std::integral_constant<int, N>) {
      const int64_t packets = op.shape.channels / N;
      const int64_t threads =
          int64_t{resident_blocks(activation_kernel<T, N>, kThreads, 0, queue)} * kThreads;
      const int64_t rows = std::clamp<int64_t>(threads / packets, 1, op.shape.pixels());
      launch(activation_kernel<T, N>, static_cast<unsigned>(ceil_div(rows * packets, kThreads)), kThreads, 0,
             queue, op, rows, static_cast<const T*>(grad_out), static_cast<T*>(out));
    });
  });
}

}  // namespace dcf
