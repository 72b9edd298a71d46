// The first layer's forward and backward passes. Each recomputes the convolution from a tile of the input:
// that is cheaper than reading it back from memory.
//
// A block keeps 64 channels' filters in shared memory, with batch norm folded in. A thread works on a few
// channels of one cell at a time: 2 x 4 pixels, which are two pooling windows.
#include "cuda/first_layer_tile.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 128, kBlockChannels = 64, kCellHeight = 2, kCellWidth = 4;
constexpr int kCellPixels = kCellHeight * kCellWidth;

// Pixels are numbered window by window, so that pixel / 4 is the window.
DCF_DEVICE constexpr int row_in_cell(int pixel) { return pixel / 2 % 2; }
DCF_DEVICE constexpr int column_in_cell(int pixel) { return pixel / 4 * 2 + pixel % 2; }

struct Cell {
  int64_t clip, top, left;
  int rows, columns;   // that the map has from here on, as far as this tile goes
  const float* patch;  // its first input channel's corner in shared memory

  DCF_DEVICE bool has(int pixel) const {
    return row_in_cell(pixel) < rows && column_in_cell(pixel) < columns;
  }
};

// The grid is (parts, input channels where a kernel needs them) for each 64 channels, folded into x and y.
template <class T, int K>
struct Block {
  using Tile = InputTile<K>;
  static constexpr int N = K == 3 ? 4 : 2;  // channels per thread
  static constexpr int kLanes = kBlockChannels / N, kSlots = kThreads / kLanes;
  static constexpr int kPatchHeight = kCellHeight + K - 1, kPatchWidth = kCellWidth + K - 1;
  using Patch = float[kPatchHeight][kPatchWidth];
  using Values = float[kCellPixels][N];

  const FirstLayer& op;
  const int part, parts;
  const bool wide;  // whether a thread's channels are one aligned packet
  const int64_t first_channel, channel;
  float* const filters;  // (taps + 1, 64): the last row is the shift
  float* const centres;
  float* const pixels;

  static size_t shared_bytes(const FirstConvolution& conv) {
    const int floats = (conv.taps() + 1) * kBlockChannels + 4 + conv.in_channels * Tile::kFloats;
    return std::max(floats, kSlots * kBlockChannels) * sizeof(float);
  }

  DCF_DEVICE Block(const FirstLayer& op, int parts, const void* map)
      : op(op),
        part(blockIdx.x % parts),
        parts(parts),
        wide(op.conv.shape.channels % N == 0 && reinterpret_cast<uintptr_t>(map) % (N * sizeof(T)) == 0),
        first_channel(int64_t{blockIdx.x / parts} * kBlockChannels),
        channel(first_channel + threadIdx.x % kLanes * N),
        filters(shared_memory<float>()),
        centres(filters + (op.conv.taps() + 1) * kBlockChannels),
        pixels(centres + 4) {
    const int taps = op.conv.taps(), column = threadIdx.x % kBlockChannels;
    const int64_t c = first_channel + column;
    const bool exists = c < op.conv.shape.channels;
    const float scale = exists ? op.norm.scale(c) : 0.0f;
    for (int tap = threadIdx.x / kBlockChannels; tap <= taps; tap += kThreads / kBlockChannels) {
      filters[tap * kBlockChannels + column] = !exists      ? 0.0f
                                               : tap < taps ? scale * op.conv.filters[c * taps + tap]
                                                            : scale * centred_offset(op, c) + op.norm.bias[c];
    }
    if (int(threadIdx.x) < op.conv.in_channels) centres[threadIdx.x] = input_centre(op, threadIdx.x);
  }

  // Whole warps call `body`, also for cells below the map's last row.
  template <class Body>
  DCF_DEVICE void for_each_cell(const Body& body) const {
    constexpr int kDown = Tile::kHeight / kCellHeight, kAcross = Tile::kWidth / kCellWidth;
    const MapShape& shape = op.conv.shape;
    for (int64_t index = part; index < Tile::count(shape); index += parts) {
      const Tile tile(shape, index);
      tile.template load<kThreads>(op.conv, [&](int in_channel) { return centres[in_channel]; }, pixels);
#pragma unroll 1
      for (int cell = threadIdx.x / kLanes; cell < kDown * kAcross; cell += kSlots) {
        const int h = cell % kDown * kCellHeight, w = cell / kDown * kCellWidth;
        if (w >= tile.columns) break;
        body(Cell{tile.clip, tile.top + h, tile.left + w, tile.rows - h, tile.columns - w,
                  pixels + h * Tile::kPitch + w});
      }
    }
  }

  DCF_DEVICE void load_patch(const Cell& cell, int in_channel, Patch& patch) const {
    DCF_UNROLL
    for (int h = 0; h < kPatchHeight; ++h) {
      load_row(cell.patch + in_channel * Tile::kFloats + h * Tile::kPitch, patch[h]);
    }
  }

  DCF_DEVICE Packet<float, N> filter_row(int row) const {
    return load_packet<N>(filters + row * kBlockChannels + threadIdx.x % kLanes * N);
  }

  // Calls body(pixel, channel, h, w), where (h, w) is the place in the cell's patch under this tap.
  template <class Body>
  static DCF_DEVICE void for_each_product(int tap, const Body& body) {
    DCF_UNROLL
    for (int i = 0; i < kCellPixels; ++i) {
      DCF_UNROLL
      for (int c = 0; c < N; ++c) body(i, c, row_in_cell(i) + tap / K, column_in_cell(i) + tap % K);
    }
  }

  // Batch norm's output.
  DCF_DEVICE void convolve(const Cell& cell, Values& z) const {
    const auto shift = filter_row(op.conv.taps());
    for_each_product(0, [&](int i, int c, int, int) { z[i][c] = shift[c]; });
#pragma unroll 1
    for (int in_channel = 0; in_channel < op.conv.in_channels; ++in_channel) {
      Patch patch;
      load_patch(cell, in_channel, patch);
      DCF_UNROLL
      for (int tap = 0; tap < K * K; ++tap) {
        const auto weights = filter_row(in_channel * K * K + tap);
        for_each_product(tap, [&](int i, int c, int h, int w) { z[i][c] += weights[c] * patch[h][w]; });
      }
    }
  }

  // Calls body(i, address) for each of the cell's outputs that exists: its pixels, or its windows if pooled.
  template <bool Pooled, class Element, class Body>
  DCF_DEVICE void for_each_output(const Cell& cell, Element* map, const Body& body) const {
    const MapShape& shape = op.conv.shape;
    if (channel >= shape.channels) return;
    const int channels = shape.channels;
    const int64_t height = shape.height >> Pooled, width = shape.width >> Pooled;
    Element* first =
        map + ((cell.clip * height + (cell.top >> Pooled)) * width + (cell.left >> Pooled)) * channels +
        channel;
    Element* lines[] = {first, first + width * channels};
    DCF_UNROLL
    for (int i = 0; i < (Pooled ? 2 : kCellPixels); ++i) {
      const int last = Pooled ? 4 * i + 3 : i;
      if (cell.has(last))
        body(i, Pooled ? first + i * channels : lines[row_in_cell(i)] + column_in_cell(i) * channels);
    }
  }

  // Calls body(c) for each of this thread's channels that exists.
  template <class Body>
  DCF_DEVICE void for_each_channel(const Body& body) const {
    DCF_UNROLL
    for (int c = 0; c < N; ++c) {
      if (channel + c < op.conv.shape.channels) body(c);
    }
  }

  template <bool Pooled>
  DCF_DEVICE void store(const Cell& cell, T* map, const Values& values) const {
    if (wide) {
      for_each_output<Pooled>(cell, map, [&](int i, T* at) { store_packet(at, rounded<T>(values[i])); });
    } else {
      for_each_output<Pooled>(cell, map, [&](int i, T* at) {
        for_each_channel([&](int c) { at[c] = static_cast<T>(values[i][c]); });
      });
    }
  }

  template <bool Pooled>
  DCF_DEVICE void load(const Cell& cell, const T* map, Loaded<T, N> (&values)[kCellPixels]) const {
    if (wide) {
      for_each_output<Pooled>(cell, map, [&](int i, const T* at) { values[i].load(at); });
    } else {
      for_each_output<Pooled>(cell, map, [&](int i, const T* at) {
        for_each_channel([&](int c) { values[i].load(c, at + c); });
      });
    }
  }

  // Batch norm's output z and the gradient g there, which is zero for pixels that reach no output.
  DCF_DEVICE void gradient(const Cell& cell, const T* grad_out, Values& z, Values& g) const {
    Loaded<T, N> upstream[kCellPixels];
    op.pool == Pool::none ? load<false>(cell, grad_out, upstream) : load<true>(cell, grad_out, upstream);
    convolve(cell, z);  // hides the loads' latency
    if (op.pool == Pool::none) {
      for_each_product(0, [&](int i, int c, int, int) { g[i][c] = upstream[i][c]; });
    } else {
      DCF_UNROLL
      for (int i = 0; i < 2 * N; ++i) {
        const int first = i / N * 4, c = i % N;
        const float window[4] = {z[first][c], z[first + 1][c], z[first + 2][c], z[first + 3][c]};
        float shares[4];
        unpool_gradient<float>(op.pool, window, upstream[i / N][c], shares);
        DCF_UNROLL
        for (int j = 0; j < 4; ++j) g[first + j][c] = shares[j];
      }
    }
    for_each_product(0, [&](int i, int c, int, int) { g[i][c] = relu_gradient(z[i][c], g[i][c]); });
  }
};

template <class T, int K>
__global__ __launch_bounds__(kThreads, 4) void forward_kernel(const __grid_constant__ FirstLayer op,
                                                              int parts, T* out) {
  using B = Block<T, K>;
  const B block(op, parts, out);
  block.for_each_cell([&](const Cell& cell) {
    typename B::Values z;
    block.convolve(cell, z);
    B::for_each_product(0, [&](int i, int c, int, int) { z[i][c] = relu(z[i][c]); });
    if (op.pool == Pool::none) return block.template store<false>(cell, out, z);
    DCF_UNROLL
    for (int i = 0; i < 2 * B::N; ++i) {
      const int first = i / B::N * 4, c = i % B::N;
      z[i / B::N][c] = pool_window(op.pool, {z[first][c], z[first + 1][c], z[first + 2][c], z[first + 3][c]});
    }
    block.template store<true>(cell, out, z);
  });
}

// The sums that finish_gradients takes, for input channel blockIdx.y. `partials` is (channels, taps + 1,
// parts).
template <class T, int K>
__global__ __launch_bounds__(kThreads, 3) void gradient_sums_kernel(const __grid_constant__ FirstLayer op,
                                                                    int parts, const T* grad_out,
                                                                    float* partials) {
  using B = Block<T, K>;
  const B block(op, parts, grad_out);
  float sums[K * K + 1][B::N] = {};
  block.for_each_cell([&](const Cell& cell) {
    typename B::Values z, g;
    typename B::Patch patch;
    block.gradient(cell, grad_out, z, g);
    block.load_patch(cell, blockIdx.y, patch);
    DCF_UNROLL
    for (int tap = 0; tap < K * K; ++tap) {
      B::for_each_product(tap, [&](int i, int c, int h, int w) { sums[tap][c] += g[i][c] * patch[h][w]; });
    }
    B::for_each_product(0, [&](int i, int c, int, int) { sums[K * K][c] += g[i][c]; });
  });

  float* of_slots = shared_memory<float>();
  const int taps = op.conv.taps();
  const int64_t channel = block.first_channel + threadIdx.x;
  DCF_UNROLL
  for (int tap = 0; tap <= K * K; ++tap) {
    __syncthreads();
    store_packet(of_slots + threadIdx.x * B::N, rounded<float>(sums[tap]));
    __syncthreads();
    if (threadIdx.x >= kBlockChannels || channel >= op.conv.shape.channels) continue;
    float total = 0;
    for (int slot = 0; slot < B::kSlots; ++slot) total += of_slots[slot * kBlockChannels + threadIdx.x];
    const int row = tap < K * K ? blockIdx.y * K * K + tap : taps;
    if (tap < K * K || blockIdx.y == 0) partials[(channel * (taps + 1) + row) * parts + block.part] = total;
  }
}

// One block per channel.
__global__ void finish_kernel(FirstLayer op, FirstLayerGradients gradients, const float* partials,
                              int parts) {
  double* sums = shared_memory<double>();
  const int rows = op.conv.taps() + 1;
  for (int row = threadIdx.x / kWarp; row < rows; row += blockDim.x / kWarp) {
    double total = 0;
#pragma unroll 4
    for (int part = threadIdx.x % kWarp; part < parts; part += kWarp) {
      total += partials[(int64_t{blockIdx.x} * rows + row) * parts + part];
    }
    total = warp_sum(total);
    if (threadIdx.x % kWarp == 0) sums[row] = total;
  }
  __syncthreads();
  if (threadIdx.x < kWarp) finish_gradients(op, gradients, blockIdx.x, sums, threadIdx.x, kWarp);
}

// Each cell's gradient for its own patch, for each block of channels. Patches overlap, so a second kernel
// adds them up.
template <int K>
struct PatchGradients {
  static constexpr int kHeight = kCellHeight + K - 1, kWidth = kCellWidth + K - 1;
  float* values;
  int64_t down, across;
  int channel_blocks;

  // A plane is one input channel of one clip.
  DCF_DEVICE float* of(int64_t plane, int64_t row, int64_t column, int channel_block) const {
    return values +
           (((plane * down + row) * across + column) * channel_blocks + channel_block) * kHeight * kWidth;
  }
};

template <class T, int K>
__global__ __launch_bounds__(kThreads) void patch_gradient_kernel(const __grid_constant__ FirstLayer op,
                                                                  int parts, FirstLayerGradients gradients,
                                                                  PatchGradients<K> patches) {
  using B = Block<T, K>;
  const B block(op, parts, gradients.grad_out);
  const MapShape& shape = op.conv.shape;
  // The filters here carry batch norm's scale, so this is MomentGradient over that scale, in terms of z.
  float slope[B::N] = {}, offset[B::N] = {};
  block.for_each_channel([&](int c) {
    const int64_t channel = block.channel + c;
    const float weight = op.norm.weight[channel], count = shape.pixels();
    if (!op.moments.values || weight == 0) return;
    slope[c] = -gradients.grad_weight[channel] / (count * weight);
    offset[c] = -gradients.grad_bias[channel] / count - slope[c] * op.norm.bias[channel];
  });
  block.for_each_cell([&](const Cell& cell) {
    typename B::Values z, g;
    block.gradient(cell, static_cast<const T*>(gradients.grad_out), z, g);
    B::for_each_product(0, [&](int i, int c, int, int) {
      g[i][c] = cell.has(i) ? g[i][c] + (slope[c] * z[i][c] + offset[c]) : 0.0f;
    });
#pragma unroll 1
    for (int in_channel = 0; in_channel < op.conv.in_channels; ++in_channel) {
      typename B::Patch patch = {};
      DCF_UNROLL
      for (int tap = 0; tap < K * K; ++tap) {
        const auto weights = block.filter_row(in_channel * K * K + tap);
        B::for_each_product(tap, [&](int i, int c, int h, int w) { patch[h][w] += weights[c] * g[i][c]; });
      }
      DCF_UNROLL
      for (int i = 0; i < B::kPatchHeight * B::kPatchWidth; ++i) {
        const float total = warp_sum(patch[i / B::kPatchWidth][i % B::kPatchWidth], B::kLanes);
        if (threadIdx.x % B::kLanes || cell.rows <= 0) continue;
        patches.of(cell.clip * op.conv.in_channels + in_channel, cell.top / kCellHeight,
                   cell.left / kCellWidth, blockIdx.x / parts)[i] = total;
      }
    }
  });
}

template <int K>
__global__ void input_gradient_kernel(FirstConvolution conv, PatchGradients<K> patches, float* grad_x) {
  const MapShape& shape = conv.shape;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= shape.pixels() * conv.in_channels) return;
  // In the padded map, where a cell's patch starts at the cell's own coordinates.
  const int64_t line = index / shape.width, h = line % shape.height + K / 2, w = index % shape.width + K / 2;
  float total = 0;
  for (int64_t row = min(h / kCellHeight, patches.down - 1); row >= 0; --row) {
    const int patch_h = h - row * kCellHeight;
    if (patch_h >= patches.kHeight) break;
    for (int64_t column = min(w / kCellWidth, patches.across - 1); column >= 0; --column) {
      const int patch_w = w - column * kCellWidth;
      if (patch_w >= patches.kWidth) break;
      for (int block = 0; block < patches.channel_blocks; ++block) {
        total += patches.of(line / shape.height, row, column, block)[patch_h * patches.kWidth + patch_w];
      }
    }
  }
  grad_x[index] = total;
}

template <class T, int K>
struct Grid {
  int channel_blocks, parts;
  size_t shared_bytes;

  template <class Kernel>
  Grid(Kernel kernel, const FirstConvolution& conv, int height, const Queue& queue)
      : channel_blocks(ceil_div(conv.shape.channels, kBlockChannels)),
        shared_bytes(Block<T, K>::shared_bytes(conv)) {
    const int blocks = resident_blocks(kernel, kThreads, shared_bytes, queue);
    parts = std::clamp<int64_t>(blocks / (channel_blocks * height), 1, InputTile<K>::count(conv.shape));
  }
  int width() const { return channel_blocks * parts; }
};

template <class T, int K>
void input_gradient(const FirstLayer& op, const FirstLayerGradients& gradients, const Queue& queue) {
  const MapShape& shape = op.conv.shape;
  const Grid<T, K> grid(patch_gradient_kernel<T, K>, op.conv, 1, queue);
  PatchGradients<K> patches{nullptr, ceil_div(shape.height, kCellHeight), ceil_div(shape.width, kCellWidth),
                            grid.channel_blocks};
  patches.values = queue.scratch<float>(shape.batch * op.conv.in_channels * patches.down * patches.across *
                                        grid.channel_blocks * patches.kHeight * patches.kWidth);
  launch(patch_gradient_kernel<T, K>, grid.width(), kThreads, grid.shared_bytes, queue, op, grid.parts,
         gradients, patches);
  launch(input_gradient_kernel<K>, ceil_div(shape.pixels() * op.conv.in_channels, kThreads), kThreads, 0,
         queue, op.conv, patches, gradients.grad_x);
}

template <class Body>
void dispatch(const FirstLayer& op, const Body& body) {
  with_float_type(op.dtype, [&]<class T>(T) {
    op.conv.size == 3 ? body.template operator()<T, 3>() : body.template operator()<T, 5>();
  });
}

}  // namespace

void first_layer_forward(const FirstLayer& op, void* out, const Queue& queue) {
  dispatch(op, [&]<class T, int K>() {
    const Grid<T, K> grid(forward_kernel<T, K>, op.conv, 1, queue);
    launch(forward_kernel<T, K>, grid.width(), kThreads, grid.shared_bytes, queue, op, grid.parts,
           static_cast<T*>(out));
  });
}

void first_layer_backward(const FirstLayer& op, const FirstLayerGradients& gradients, const Queue& queue) {
  dispatch(op, [&]<class T, int K>() {
    const FirstConvolution& conv = op.conv;
    const Grid<T, K> grid(gradient_sums_kernel<T, K>, conv, conv.in_channels, queue);
    float* partials = queue.scratch<float>(conv.shape.channels * (conv.taps() + 1) * grid.parts);
    launch(gradient_sums_kernel<T, K>, dim3(grid.width(), conv.in_channels), kThreads, grid.shared_bytes,
           queue, op, grid.parts, static_cast<const T*>(gradients.grad_out), partials);
    launch(finish_kernel, conv.shape.channels, 10 * kWarp, (conv.taps() + 1) * sizeof(double), queue, op,
           gradients, partials, grid.parts);
    if (gradients.grad_x) input_gradient<T, K>(op, gradients, queue);
  });
}

}  // namespace dcf
