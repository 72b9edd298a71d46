#include "cpu/winograd_plan.h"

#include <cmath>
#include <limits>

#include "cpu/winograd_product.h"

namespace dcf {
namespace {

// Transformed filters are four times the size of the filters, so only a narrow layer's stay in L3. A wide
// layer's are made in L2 just before use, for a block of tiles large enough to repay that.
constexpr int64_t kMostKeptBytes = 7 << 20;
constexpr int64_t kTilesInCache = 24, kTilesPerFilterTransform = 96;

}  // namespace

WinogradPlan::WinogradPlan(const MapShape& output, const Filters& filters) : shape(output), filters(filters) {
  const int threads = part_count(output.pixels() * filters.count(), 1 << 21);
  double least = std::numeric_limits<double>::infinity();
  WinogradPlan candidate = *this;
  for (const Tiling& option : tilings()) {
    if (option.size != filters.size) continue;
    // With eight points on both axes, the filters' gradient errs by over 1e-5 of its largest value in places.
    if (filters.is_flipped && option.positions() == kMostPoints * kMostPoints) continue;
    candidate.tiling = &option;
    candidate.tiles_down = ceil_div(shape.height, option.rows);
    candidate.tiles_across = ceil_div(shape.width, option.columns);
    for (int parts = 1; parts <= std::min<int64_t>(threads, channel_blocks()); ++parts) {
      candidate.channel_parts = parts;
      candidate.tile_parts = std::min<int64_t>(threads / parts, candidate.tiles());
      candidate.choose_blocks();
      if (const double cost = candidate.cost(); cost < least) least = cost, *this = candidate;
    }
  }
}

void WinogradPlan::choose_blocks() {
  const int64_t share = ceil_div(tiles(), tile_parts);
  const int64_t filter_bytes =
      depth_blocks() * channel_blocks() * tiling->positions() * kChannelBlock * kChannelBlock * sizeof(float);
  keeps_filters = filter_bytes <= kMostKeptBytes && share > kTilesPerFilterTransform;
  const int64_t most = keeps_filters ? kTilesInCache : kTilesPerFilterTransform;
  block_tiles = std::min(share, round_up(ceil_div(share, ceil_div(share, most)), kProductRows));
}

// The busiest thread's time, in units of one position's product for one tile and 64 by 64 channels.
double WinogradPlan::cost() const {
  constexpr double kTileTransform = 0.1, kFilterTransform = 5;
  const double share = ceil_div(tiles(), tile_parts), blocks = ceil_div(channel_blocks(), channel_parts);
  // Going backwards, threads that share channels have their own copies of the filters' gradient to add up.
  const double filter_passes =
      (keeps_filters ? 1 : std::ceil(share / block_tiles)) + 2 * (filters.is_flipped && tile_parts > 1);
  return tiling->positions() * (depth_blocks() * blocks * (share + kFilterTransform * filter_passes) +
                                kTileTransform * share * (depth_blocks() + blocks));
}

}  // namespace dcf
