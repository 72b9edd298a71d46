#include "cpu/winograd_product.h"

#include <array>
#include <utility>

namespace dcf {
namespace {

constexpr int kLine = 64 / sizeof(float);

// A block of the result that stays in registers, and two streams to fetch, a step for each unit of depth.
struct Block {
  const float *left, *right;
  float* result;
  int depth;
  bool adds;
  const float *near, *far;
  int64_t near_step, far_step;
};

template <int rows, int vectors, bool is_left_transposed>
void multiply_block(const Block& block) {
  constexpr int row_stride = is_left_transposed ? 1 : kChannelBlock;
  constexpr int depth_stride = is_left_transposed ? kChannelBlock : 1;
  const float *left = block.left, *right = block.right, *near = block.near, *far = block.far;
  const float* end = right + block.depth * kChannelBlock;
  float* result = block.result;
  Vec sums[rows * vectors];
  DCF_UNROLL
  for (Vec& sum : sums) sum = Vec{};
  do {
    __builtin_prefetch(near, 0, 2);
    __builtin_prefetch(far, 0, 2);
    Vec factors[vectors];
    DCF_UNROLL
    for (int v = 0; v < vectors; ++v) factors[v] = load(right + v * kLanes);
    DCF_UNROLL
    for (int i = 0; i < rows * vectors; ++i) sums[i] += left[i / vectors * row_stride] * factors[i % vectors];
    left += depth_stride, right += kChannelBlock, near += block.near_step, far += block.far_step;
  } while (right != end);
  // Adding last keeps each sum short, which float32 needs at great depths.
  if (block.adds) {
    DCF_UNROLL
    for (int i = 0; i < rows * vectors; ++i)
      sums[i] += load(result + i / vectors * kChannelBlock + i % vectors * kLanes);
  }
  DCF_UNROLL
  for (int i = 0; i < rows * vectors; ++i)
    store(result + i / vectors * kChannelBlock + i % vectors * kLanes, sums[i]);
}

template <int... index>
constexpr auto list_kernels(std::integer_sequence<int, index...>) {
  return std::array{
      multiply_block<index / 2 / kStripVectors + 1, index / 2 % kStripVectors + 1, index % 2>...};
}

constexpr auto kKernels = list_kernels(std::make_integer_sequence<int, kProductRows * kStripVectors * 2>{});

}  // namespace

void multiply(const Product& product, Prefetcher& upcoming) {
  const int groups = ceil_div(product.rows, kProductRows), vectors = ceil_div(product.channels, kLanes);
  const int least_rows = product.rows / groups, taller_groups = product.rows % groups;
  const int blocks = groups * ceil_div(vectors, kStripVectors);
  Block block{.depth = product.depth,
              .adds = product.adds,
              .near_step = std::min(kLine, ceil_div(kChannelBlock, blocks))};
  // Near is the next position's right-hand side. Far comes from memory, at a pace that it can keep up.
  const int64_t far_size = product.depth * kLine / 2 * kStrip / kChannelBlock;
  for (int position = 0; position < product.positions; ++position) {
    const float* right = product.right.data + position * product.right.position_stride;
    block.near = right + product.right.position_stride;
    for (int group = 0, row = 0; group < groups; ++group) {
      const int rows = least_rows + (group < taller_groups);
      block.left = product.left.data + position * product.left.position_stride +
                   row * (product.is_left_transposed ? 1 : kChannelBlock);
      for (int v = 0; v < vectors; v += kStripVectors) {
        block.right = right + v * kLanes;
        block.result = product.result.at(row, v * kLanes).data + position * product.result.position_stride;
        const Prefetcher::Span far = upcoming.take(far_size);
        block.far = far.size ? far.start : right;
        block.far_step = ceil_div<int>(far.size, product.depth);
        const int strip = std::min(kStripVectors, vectors - v);
        kKernels[((rows - 1) * kStripVectors + strip - 1) * 2 + product.is_left_transposed](block);
        block.near += block.near_step * product.depth;
      }
      row += rows;
    }
  }
}

}  // namespace dcf
