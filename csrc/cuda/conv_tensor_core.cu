// The forward convolution as an implicit product: 64 output channels by one tile of pixels per warpgroup.
//
// Channels are the product's rows and pixels its columns. A thread so ends up with two channels and whole
// pooling windows: statistics, batch norm and pooling need no exchange between threads. Two blocks share a
// multiprocessor, and one's epilogue overlaps the other's products.
#include "cuda/channel_sums.cuh"
#include "cuda/conv_tiles.cuh"

namespace dcf {
namespace {

// One tap of 64 filters, for 64 input channels. Packed filters are (out / 64, in / 64, tap) of these tiles.
constexpr int kFilterBytes = kRowHalves * kRowBytes;

constexpr int kPackSide = 32, kPackThreads = 256, kPackPitch = kPackSide * kTaps + 1;

// A block turns a square of 32 x 32 filters around in shared memory, so that it reads and writes whole lines.
template <class T, bool Mirrored>
__global__ void pack_kernel(const float* filters, unsigned char* packed) {
  float* square = shared_memory<float>();
#pragma unroll 12
  for (int i = threadIdx.x; i < kPackSide * kPackSide * kTaps; i += kPackThreads) {
    const int out = i / (kPackSide * kTaps), rest = i % (kPackSide * kTaps);
    const int64_t first =
        (int64_t{blockIdx.y * kPackSide + out} * gridDim.x + blockIdx.x) * kPackSide * kTaps;
    square[out * kPackPitch + rest] = filters[first + rest];
  }
  __syncthreads();
  const int depth_blocks = (Mirrored ? gridDim.y : gridDim.x) * kPackSide / kRowHalves;
  for (int i = threadIdx.x; i < kPackSide * kPackSide / 8 * kTaps; i += kPackThreads) {
    const int eight = i % 4 * 8, row = i / 4 % kPackSide, tap = i / 4 / kPackSide;
    float values[8];
    DCF_UNROLL
    for (int j = 0; j < 8; ++j) {
      values[j] = Mirrored ? square[(eight + j) * kPackPitch + row * kTaps + (kTaps - 1 - tap)]
                           : square[row * kPackPitch + (eight + j) * kTaps + tap];
    }
    const int out = (Mirrored ? blockIdx.x : blockIdx.y) * kPackSide + row;
    const int in = (Mirrored ? blockIdx.y : blockIdx.x) * kPackSide + eight;
    const int64_t tile = (int64_t{out / kRowHalves} * depth_blocks + in / kRowHalves) * kTaps + tap;
    store_packet(
        reinterpret_cast<T*>(packed + tile * kFilterBytes + swizzled(out % kRowHalves, in % kRowHalves / 8)),
        rounded<T>(values));
  }
}

// Rounds the filters to the maps' type, in the order that the convolution reads them.
const unsigned char* pack(const TensorCoreConv& conv, const Filters& filters, const Queue& queue) {
  const unsigned in = conv.in_channels / kPackSide, out = conv.shape.channels / kPackSide;
  auto* packed = queue.scratch<unsigned char>(2 * kTaps * conv.in_channels * conv.shape.channels);
  with_half_type(conv.dtype, [&]<class T>(T) {
    launch(filters.mirrored ? pack_kernel<T, true> : pack_kernel<T, false>,
           filters.mirrored ? dim3(out, in) : dim3(in, out), kPackThreads,
           kPackSide * kPackPitch * sizeof(float), queue, filters.values, packed);
  });
  return packed;
}

struct Epilogue {
  bool gathers_statistics = false, normalises = false, relu = false;
  Pool pool = Pool::none;
  Normalisation norm{};
};

template <int Rows>
struct Problem {
  BoxMap patches, results;
  ConvTiles<Rows> tiles;
  MapShape shape;
  int depth_blocks, channel_blocks;
  const unsigned char* packed;
  Epilogue epilogue;
  PartialSums partials;
};

template <int Rows>
struct SharedTiles {
  static constexpr int kFilterSlots = Rows == 32 ? 3 : 6;  // all that fit twice on a multiprocessor
  unsigned char patches[2][ConvTiles<Rows>::kPatchSlotBytes];
  unsigned char filters[kFilterSlots][kFilterBytes];
  CopyBarrier patch_arrived[2], filter_arrived[kFilterSlots];
};

// A thread's share of one tile: value(row, channel, column) for 2 channels and 2 columns.
template <class T, int Rows>
struct Results {
  float sums[Rows * 4];

  DCF_DEVICE float& value(int row, int channel, int column) { return sums[row * 4 + channel * 2 + column]; }

  DCF_DEVICE void normalise(const Epilogue& epilogue, int first_channel) {
    DCF_UNROLL
    for (int c = 0; c < 2; ++c) {
      const int channel = first_channel + 8 * c;
      const float mean = epilogue.norm.mean[channel], scale = epilogue.norm.scale(channel);
      const float bias = epilogue.norm.bias[channel];
      DCF_UNROLL
      for (int i = 0; i < Rows * 2; ++i) {
        const float z = fmaf(value(i / 2, c, i % 2) - mean, scale, bias);
        value(i / 2, c, i % 2) = epilogue.relu ? relu(z) : z;
      }
    }
  }

  // Of the values as they are stored, which is what batch norm will see.
  DCF_DEVICE void add_moments(int rows, int columns, SumPair (&totals)[2]) {
    ShiftedMoments moments[2] = {{value(0, 0, 0)}, {value(0, 1, 0)}};
    DCF_UNROLL
    for (int i = 0; i < Rows * 2; ++i) {
      if (i / 2 >= rows) break;
      const auto pair = rounded<T>({value(i / 2, i % 2, 0), value(i / 2, i % 2, 1)});
      if (columns > 0) moments[i % 2].add(pair[0]);
      if (columns > 1) moments[i % 2].add(pair[1]);
    }
    DCF_UNROLL
    for (int c = 0; c < 2; ++c) {
      if (columns > 0) totals[c] += moments[c].unshifted(rows * min(columns, 2));
    }
  }

  static DCF_DEVICE uint32_t word(float first, float second) {
    const auto pair = rounded<T>({first, second});
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
  }

  DCF_DEVICE float pooled(Pool pool, int row, int c) {
    return pool_window(pool, {value(2 * row, c, 0), value(2 * row, c, 1), value(2 * row + 1, c, 0),
                              value(2 * row + 1, c, 1)});
  }

  // Lays the tile out channels-last, 8 pixels at a time.
  template <Pool P>
  DCF_DEVICE void stage(unsigned char* tile) {
    const int column = threadIdx.x % 8, piece = threadIdx.x / kWarp * 2 + threadIdx.x / 8 % 2;
    // A pooled tile is 4 wide, so a thread's pair of values is from two rows.
    unsigned char* target = tile + swizzled(P == Pool::none ? column : column % 2 * 4 + column / 2, piece);
    DCF_UNROLL
    for (int i = 0; i < (P == Pool::none ? Rows : Rows / 4); ++i) {
      const auto pair = [&](int c) {
        return P == Pool::none ? word(value(i, c, 0), value(i, c, 1))
                               : word(pooled(P, 2 * i, c), pooled(P, 2 * i + 1, c));
      };
      store_transposed(target + i * 8 * kRowBytes, pair(0), pair(1));
    }
  }
};

// Thread 0's copies, which run ahead of the products. A round is 64 input channels of one tile.
template <int Rows>
struct Loader {
  using Shared = SharedTiles<Rows>;
  const Problem<Rows>& problem;
  Shared& shared;
  const unsigned char* filters;
  int tile, filters_left;
  int depth = 0, patch_slot = 0, filter = 0, filter_slot = 0;

  DCF_DEVICE void next_patch() {
    if (tile >= problem.tiles.count) return;
    wait_for_stores();  // the last tile's results were staged in this slot
    shared.patch_arrived[patch_slot].expect(ConvTiles<Rows>::kPatchBytes);
    shared.patch_arrived[patch_slot].load(shared.patches[patch_slot], problem.patches,
                                          problem.tiles.corner(tile, depth * kRowHalves, 1));
    patch_slot ^= 1;
    if (++depth < problem.depth_blocks) return;
    depth = 0;
    tile += problem.partials.parts;
  }

  DCF_DEVICE void next_filter() {
    if (filters_left-- <= 0) return;
    shared.filter_arrived[filter_slot].expect(kFilterBytes);
    shared.filter_arrived[filter_slot].load(shared.filters[filter_slot], filters + filter * kFilterBytes,
                                            kFilterBytes);
    if (++filter_slot == Shared::kFilterSlots) filter_slot = 0;
    if (++filter == problem.depth_blocks * kTaps) filter = 0;
  }
};

template <class T, int Rows>
DCF_DEVICE void convolve(const Problem<Rows>& problem) {
  using Shared = SharedTiles<Rows>;
  using Tiles = ConvTiles<Rows>;
  Shared& shared = *shared_memory<Shared>();
  const Epilogue& epilogue = problem.epilogue;
  const int channel_block = blockIdx.x % problem.channel_blocks, part = blockIdx.x / problem.channel_blocks;
  const int parts = problem.partials.parts, steps_per_tile = problem.depth_blocks * kTaps;
  const int lane = threadIdx.x % kWarp,
            channel = channel_block * kRowHalves + threadIdx.x / kWarp * 16 + lane / 4;

  Loader<Rows> loader{problem, shared,
                      problem.packed + int64_t{channel_block} * steps_per_tile * kFilterBytes, part,
                      ceil_div(problem.tiles.count - part, parts) * steps_per_tile};
  if (threadIdx.x == 0) {
    for (CopyBarrier& barrier : shared.patch_arrived) barrier.reset();
    for (CopyBarrier& barrier : shared.filter_arrived) barrier.reset();
    fence_for_copies();
    loader.next_patch();
    for (int slot = 1; slot < Shared::kFilterSlots; ++slot) loader.next_filter();
  }
  __syncthreads();

  Results<T, Rows> results;
  SumPair totals[2] = {};
  unsigned round = 0, filter_slot = 0, filter_fill = 0;
  for (int tile = part; tile < problem.tiles.count; tile += parts) {
    for (int depth = 0; depth < problem.depth_blocks; ++depth, ++round) {
      shared.patch_arrived[round % 2].wait(round / 2);
      DCF_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const unsigned char* pixels =
            shared.patches[round % 2] + tap / 3 * Tiles::kPatchLineBytes + tap % 3 * kRowBytes;
        shared.filter_arrived[filter_slot].wait(filter_fill);
        begin_products();
        DCF_UNROLL
        for (int byte = 0; byte < kRowBytes; byte += 32) {
          start_product<T, Along::depth>(results.sums, {shared.filters[filter_slot] + byte, 8 * kRowBytes},
                                         {pixels + byte, Tiles::kPatchLineBytes}, depth + tap + byte > 0);
        }
        end_products();
        __syncthreads();  // every warp is done with the tap before
        if (threadIdx.x == 0) {
          loader.next_filter();
          if (tap == 2) loader.next_patch();  // by now the staged results have most likely left
        }
        if (++filter_slot == Shared::kFilterSlots) filter_slot = 0, ++filter_fill;
      }
    }
    wait_for_products(results.sums);
    __syncthreads();

    Corner corner = problem.tiles.corner(tile, channel_block * kRowHalves);
    unsigned char* staged = shared.patches[(round - 1) % 2];
    if (epilogue.normalises) results.normalise(epilogue, channel);
    if (epilogue.pool == Pool::none) results.template stage<Pool::none>(staged);
    if (epilogue.pool == Pool::average) results.template stage<Pool::average>(staged);
    if (epilogue.pool == Pool::max) results.template stage<Pool::max>(staged);
    fence_for_copies();
    __syncthreads();
    if (epilogue.pool != Pool::none) corner.left /= 2, corner.top /= 2;
    if (threadIdx.x == 0) store_box(problem.results, corner, staged);
    if (epilogue.gathers_statistics) {
      results.add_moments(min(Rows, int(problem.shape.height) - corner.top),
                          int(problem.shape.width) - corner.left - lane % 4 * 2, totals);
    }
  }
  if (threadIdx.x == 0) wait_for_stores();
  if (!epilogue.gathers_statistics) return;
  DCF_UNROLL
  for (int c = 0; c < 2; ++c) {
    const SumPair total{warp_sum(totals[c].first, 4), warp_sum(totals[c].second, 4)};
    if (lane % 4 == 0) problem.partials.at(channel + 8 * c, part) = total;
  }
}

template <class T, int Rows>
__global__ __launch_bounds__(kWarpgroup, 2) void conv_kernel(const __grid_constant__ Problem<Rows> problem) {
  if constexpr (kCompilingForHopper) convolve<T>(problem);
}

template <int Rows>
int part_count(const MapShape& shape, const Queue& queue) {
  const int channel_blocks = shape.channels / kRowHalves;
  return std::clamp(2 * multiprocessor_count(queue) / channel_blocks, 1, ConvTiles<Rows>(shape).count);
}

// The rows that the busiest block goes through. Each tile costs a few more, for its filters and its halo.
template <int Rows>
int64_t cost(const MapShape& shape, const Queue& queue) {
  return int64_t{Rows + 4} * ceil_div(ConvTiles<Rows>(shape).count, part_count<Rows>(shape, queue));
}

void run(const TensorCoreConv& conv, const Filters& filters, const Epilogue& epilogue,
         const Statistics* statistics, void* out, const Queue& queue) {
  const MapShape& shape = conv.shape;
  const int rows = cost<32>(shape, queue) <= cost<20>(shape, queue) ? 32 : 20;
  with_constant<32, 20>(rows, [&]<int Rows>(std::integral_constant<int, Rows>) {
    const int parts = part_count<Rows>(shape, queue), shrink = epilogue.pool == Pool::none ? 1 : 2;
    const auto partials = PartialSums::allocate(statistics ? shape.channels : 0, parts, queue);
    const Problem<Rows> problem{
        ConvTiles<Rows>::patches(conv),
        box_map(out, shape.pooled(epilogue.pool), Rows / shrink, ConvTiles<Rows>::kWidth / shrink),
        ConvTiles<Rows>(shape),
        shape,
        int(conv.in_channels / kRowHalves),
        int(shape.channels / kRowHalves),
        pack(conv, filters, queue),
        epilogue,
        partials};
    with_half_type(conv.dtype, [&]<class T>(T) {
      launch(conv_kernel<T, Rows>, parts * problem.channel_blocks, kWarpgroup, sizeof(SharedTiles<Rows>),
             queue, problem);
    });
    if (statistics) {
      finish_sums(problem.partials, shape.channels, RecordMoments{*statistics, double(shape.pixels())},
                  queue);
    }
  });
}

}  // namespace

bool has_tensor_core_conv(const Queue&) { return runs_hopper_build(); }

void conv_tensor_core(const TensorCoreConv& conv, const Filters& filters, void* y,
                      const Statistics* statistics, const Queue& queue) {
  run(conv, filters, {.gathers_statistics = statistics != nullptr}, statistics, y, queue);
}

void conv_bn_relu_pool(const TensorCoreConv& conv, const Filters& filters, const Normalisation& norm,
                       bool relu, Pool pool, void* out, const Queue& queue) {
  run(conv, filters, {.normalises = true, .relu = relu, .pool = pool, .norm = norm}, nullptr, out, queue);
}

}  // namespace dcf
