// How a convolution is cut into tiles, blocks and threads' shares. It depends on sizes alone, never on
// timing.
#pragma once

#include "cpu/winograd_filters.h"

namespace dcf {

struct WinogradPlan {
  MapShape shape;  // of the output
  Filters filters;
  const Tiling* tiling;
  int64_t tiles_down, tiles_across;  // in each image
  int tile_parts, channel_parts;     // threads share the tiles, the blocks of output channels, or both
  int64_t block_tiles;               // how many are transformed and multiplied at once
  bool keeps_filters;                // transformed once, or else again for each block of tiles

  WinogradPlan(const MapShape& output, const Filters& filters);

  int parts() const { return tile_parts * channel_parts; }
  int64_t tiles() const { return shape.batch * tiles_down * tiles_across; }
  int64_t depth_blocks() const { return ceil_div(filters.depth, kChannelBlock); }
  int64_t channel_blocks() const { return ceil_div(filters.channels, kChannelBlock); }

 private:
  void choose_blocks();
  double cost() const;
};

}  // namespace dcf
