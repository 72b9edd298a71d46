// The filters' gradient as an implicit product whose depth is the pixels.
//
// A block owns 64 x 64 channels and a share of the tiles. Each of its three warpgroups takes one row of the
// filter: that row's three taps are one operand 192 wide, whose thirds start one pixel apart in the patch.
#include "cuda/conv_tiles.cuh"

namespace dcf {
namespace {

constexpr int kRows = 16, kSlots = 5, kThreads = 3 * kWarpgroup;
constexpr int kBlockSums = kRowHalves * kTaps * kRowHalves;
using Tiles = ConvTiles<kRows>;

struct Problem {
  BoxMap patches, gradients;
  Tiles tiles;
  int in_blocks, block_pairs, parts;
  float* partials;  // (part, out / 64, in / 64) of (64 out, tap, 64 in)
};

struct SharedTiles {
  struct {
    unsigned char patch[Tiles::kPatchSlotBytes], gradient[kRows * Tiles::kLineBytes];
  } slots[kSlots];
  CopyBarrier arrived[kSlots];
};

template <class T>
DCF_DEVICE void sum_products(const Problem& problem) {
  SharedTiles& shared = *shared_memory<SharedTiles>();
  const int pair = blockIdx.x % problem.block_pairs, part = blockIdx.x / problem.block_pairs;
  const int turns = ceil_div(problem.tiles.count - part, problem.parts),
            filter_row = threadIdx.x / kWarpgroup;
  const auto load = [&](int turn) {
    if (turn >= turns) return;
    const int slot = turn % kSlots, tile = part + turn * problem.parts;
    shared.arrived[slot].expect(Tiles::kPatchBytes + kRows * Tiles::kLineBytes);
    shared.arrived[slot].load(shared.slots[slot].patch, problem.patches,
                              problem.tiles.corner(tile, pair % problem.in_blocks * kRowHalves, 1));
    shared.arrived[slot].load(shared.slots[slot].gradient, problem.gradients,
                              problem.tiles.corner(tile, pair / problem.in_blocks * kRowHalves));
  };
  if (threadIdx.x == 0) {
    for (CopyBarrier& barrier : shared.arrived) barrier.reset();
    fence_for_copies();
    for (int turn = 0; turn < kSlots - 1; ++turn) load(turn);
  }
  __syncthreads();

  float sums[96];
  for (int turn = 0; turn < turns; ++turn) {
    const auto& slot = shared.slots[turn % kSlots];
    shared.arrived[turn % kSlots].wait(turn / kSlots);
    begin_products();
    DCF_UNROLL
    for (int row = 0; row < kRows; row += 2) {
      const Operand taps{slot.patch + (row + filter_row) * Tiles::kPatchLineBytes, Tiles::kPatchLineBytes,
                         kRowBytes};
      start_product<T, Along::outer>(sums, {slot.gradient + row * Tiles::kLineBytes, Tiles::kLineBytes}, taps,
                                     turn + row > 0);
    }
    end_products();
    __syncthreads();  // every warp is done with the turn before
    if (threadIdx.x == 0) load(turn + kSlots - 1);
  }
  wait_for_products(sums);

  const int lane = threadIdx.x % kWarp, out = threadIdx.x % kWarpgroup / kWarp * 16 + lane / 4;
  float* target =
      problem.partials + int64_t{blockIdx.x} * kBlockSums + (out * kTaps + filter_row * 3) * kRowHalves;
  DCF_UNROLL
  for (int i = 0; i < 96; i += 2) {
    store_packet(target + i / 2 % 2 * 8 * kTaps * kRowHalves + i / 4 * 8 + lane % 4 * 2,
                 Packet<float, 2>{sums[i], sums[i + 1]});
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, 1) void products_kernel(const __grid_constant__ Problem problem) {
  if constexpr (kCompilingForHopper) sum_products<T>(problem);
}

constexpr int kFilterSums = kTaps * kRowHalves, kFilterPackets = kFilterSums / 4, kMaxTeams = 7;

// A block adds up one output channel's 64 x 9 sums, in teams that share the parts, and puts the taps last.
__global__ void add_parts_kernel(const float* partials, int in_blocks, int block_pairs, int parts,
                                 float* grad_filters) {
  float* of_teams = shared_memory<float>();
  const int pair = blockIdx.x / kRowHalves, out = blockIdx.x % kRowHalves;
  float total[4] = {};
#pragma unroll 4
  for (int part = threadIdx.y; part < parts; part += blockDim.y) {
    const auto packet = load_packet<4>(partials + (int64_t{part} * block_pairs + pair) * kBlockSums +
                                       out * kFilterSums + threadIdx.x * 4);
    DCF_UNROLL
    for (int i = 0; i < 4; ++i) total[i] += packet[i];
  }
  DCF_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int place = threadIdx.x * 4 + i;
    of_teams[threadIdx.y * kFilterSums + place % kRowHalves * kTaps + place / kRowHalves] = total[i];
  }
  __syncthreads();
  const int64_t filter = int64_t{pair / in_blocks} * kRowHalves + out;
  float* target = grad_filters + (filter * in_blocks + pair % in_blocks) * kFilterSums;
  for (int i = threadIdx.y * kFilterPackets + threadIdx.x; i < kFilterSums;
       i += blockDim.y * kFilterPackets) {
    float sum = 0;
    for (unsigned team = 0; team < blockDim.y; ++team) sum += of_teams[team * kFilterSums + i];
    target[i] = sum;
  }
}

}  // namespace

void conv_filter_gradient(const TensorCoreConv& conv, const void* grad_y, float* grad_filters,
                          const Queue& queue) {
  const Tiles tiles(conv.shape);
  const int in_blocks = conv.in_channels / kRowHalves,
            block_pairs = conv.shape.channels / kRowHalves * in_blocks;
  const int parts = std::clamp(multiprocessor_count(queue) / block_pairs, 1, tiles.count);
  const Problem problem{Tiles::patches(conv),
                        box_map(grad_y, conv.shape, kRows, Tiles::kWidth),
                        tiles,
                        in_blocks,
                        block_pairs,
                        parts,
                        queue.scratch<float>(int64_t{parts} * block_pairs * kBlockSums)};
  with_half_type(conv.dtype, [&]<class T>(T) {
    launch(products_kernel<T>, parts * block_pairs, kThreads, sizeof(SharedTiles), queue, problem);
  });
  const int teams = std::min(ceil_div(parts, 4), kMaxTeams);
  launch(add_parts_kernel, block_pairs * kRowHalves, dim3(kFilterPackets, teams),
         teams * kFilterSums * sizeof(float), queue, problem.partials, in_blocks, block_pairs, parts,
         grad_filters);
}

}  // namespace dcf
