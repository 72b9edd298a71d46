// Moves filters between torch's layouts and transformed panels, a block at a time.
#pragma once

#include "cpu/prefetcher.h"
#include "cpu/winograd_tiling.h"

namespace dcf {

// Filters as the right-hand side of a product: `depth` channels are summed over to give `channels`.
struct Filters {
  float* data;
  int size;
  int64_t depth, channels;
  int64_t depth_stride, channel_stride, tap_stride;  // torch's two dense layouts make one of these 1
  bool is_flipped;

  // Those of the convolution that takes the output's gradient to the input's.
  Filters transposed() const {
    return {data, size, channels, depth, channel_stride, depth_stride, tap_stride, !is_flipped};
  }
  int64_t count() const { return depth * channels * size * size; }

  // At most kChannelBlock in both directions.
  Filters block(int64_t first_depth, int64_t first_channel) const;
  void list(Prefetcher& upcoming) const;
};

void expand_filters(const Tiling& tiling, const Filters& block, Panels target);
// Turns a transformed gradient into the block's layout, and writes it there or adds it.
void project_filters(const Tiling& tiling, Panels source, const Filters& block, bool adds);

}  // namespace dcf
