#include "cpu/winograd_filters.h"

#include "cpu/vector_math.h"

namespace dcf {
namespace {

constexpr int kMostTaps = 25;

// Runs of consecutive floats in torch's layout, and the vectors in ours that hold one float of each run.
struct Runs {
  float* start;
  int64_t stride;
  int count, length;
  float* vectors;
  int64_t vector_stride;
};

enum class Move { gather, scatter, scatter_add };

template <Move move>
DCF_INLINE void put(float* target, Vec value, int lanes) {
  store_first(target, move == Move::scatter_add ? value + load_first(target, lanes) : value, lanes);
}

template <Move move>
DCF_INLINE void move_square(const Runs& runs, int first, int count, int length) {
  Vec square[kLanes];
  float *run = runs.start + first, *vector = runs.vectors + first * runs.vector_stride;
  DCF_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (move == Move::gather) {
      square[i] = i < count ? load_first(run + i * runs.stride, length) : Vec{};
    } else {
      square[i] = i < length ? load(vector + i * runs.vector_stride) : Vec{};
    }
  }
  transpose(square);
  DCF_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (move == Move::gather) {
      if (i < length) store(vector + i * runs.vector_stride, square[i]);
    } else {
      if (i < count) put<move>(run + i * runs.stride, square[i], length);
    }
  }
}

template <Move move>
void move_runs(const Runs runs) {
  for (int first = 0; first < runs.length; first += kLanes) {
    const int length = std::min(kLanes, runs.length - first);
    if (runs.count == kLanes && length == kLanes) {
      move_square<move>(runs, first, kLanes, kLanes);
    } else if (runs.count == kLanes && length == 9 % kLanes) {
      move_square<move>(runs, first, kLanes, 9 % kLanes);  // what 3x3 and 5x5 filters both leave over
    } else {
      move_square<move>(runs, first, runs.count, length);
    }
  }
}

// Moves `depth` filters of each channel to or from `packed`, which is (depth, taps, kChannelBlock).
template <Move move>
void move_filters(const Filters& block, int64_t first, int depth, float* packed) {
  const int taps = block.size * block.size;
  const int64_t tap_step = block.is_flipped ? -kChannelBlock : kChannelBlock,
                filter_step = taps * kChannelBlock;
  if (block.is_flipped) packed += (taps - 1) * kChannelBlock;
  for_each_vector(block.channels, [&](int64_t channel, int lanes) {
    float* start = block.data + first * block.depth_stride + channel * block.channel_stride;
    float* vectors = packed + channel;
    const int64_t stride = block.channel_stride;
    if (block.tap_stride == 1 && block.depth_stride == taps && !block.is_flipped) {
      move_runs<move>({start, stride, lanes, depth * taps, vectors, tap_step});
    } else if (block.tap_stride == 1) {
      for (int d = 0; d < depth; ++d) {
        move_runs<move>(
            {start + d * block.depth_stride, stride, lanes, taps, vectors + d * filter_step, tap_step});
      }
    } else if (block.depth_stride == 1) {
      for (int tap = 0; tap < taps; ++tap) {
        move_runs<move>(
            {start + tap * block.tap_stride, stride, lanes, depth, vectors + tap * tap_step, filter_step});
      }
    } else {
      for (int d = 0; d < depth; ++d) {
        for (int tap = 0; tap < taps; ++tap) {
          float* theirs = start + d * block.depth_stride + tap * block.tap_stride;
          float* ours = vectors + d * filter_step + tap * tap_step;
          move == Move::gather ? store(ours, load_first(theirs, lanes))
                               : put<move>(theirs, load(ours), lanes);
        }
      }
    }
  });
}

// How many filters of each channel to pack at once: few, unless they are what lies along torch's vectors.
int packed_depth(const Filters& block) { return block.is_flipped ? 2 : kLanes; }

}  // namespace

Filters Filters::block(int64_t first_depth, int64_t first_channel) const {
  Filters part = *this;
  part.data += first_depth * depth_stride + first_channel * channel_stride;
  part.depth = std::min<int64_t>(kChannelBlock, depth - first_depth);
  part.channels = std::min<int64_t>(kChannelBlock, channels - first_channel);
  return part;
}

void Filters::list(Prefetcher& upcoming) const {
  if (is_flipped) return transposed().list(upcoming);
  if (tap_stride == 1) return upcoming.add(data, depth * size * size, channels, channel_stride);
  upcoming.add(data, depth, channels * size * size, tap_stride);
}

void expand_filters(const Tiling& tiling, const Filters& block, Panels target) {
  alignas(64) float packed[kLanes * kMostTaps * kChannelBlock];
  const int step = packed_depth(block), vectors = ceil_div(block.channels, kLanes);
  for (int64_t first = 0; first < block.depth; first += step) {
    const int depth = std::min<int64_t>(step, block.depth - first);
    move_filters<Move::gather>(block, first, depth, packed);
    for (int d = 0; d < depth; ++d) {
      tiling.expand_filter(packed + d * block.size * block.size * kChannelBlock, target.at(first + d),
                           vectors);
    }
  }
}

void project_filters(const Tiling& tiling, Panels source, const Filters& block, bool adds) {
  alignas(64) float packed[kLanes * kMostTaps * kChannelBlock];
  const int step = packed_depth(block), vectors = ceil_div(block.channels, kLanes);
  for (int64_t first = 0; first < block.depth; first += step) {
    const int depth = std::min<int64_t>(step, block.depth - first);
    for (int d = 0; d < depth; ++d) {
      tiling.project_filter(source.at(first + d), packed + d * block.size * block.size * kChannelBlock,
                            vectors);
    }
    (adds ? move_filters<Move::scatter_add> : move_filters<Move::scatter>)(block, first, depth, packed);
  }
}

}  // namespace dcf
