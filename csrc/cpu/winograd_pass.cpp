#include "cpu/winograd_pass.h"

#include "cpu/winograd_product.h"

namespace dcf {
namespace {

constexpr int64_t kLine = 64 / sizeof(float);
constexpr int64_t kStagedColumns = 16;  // of the result, handed on at once while they are in L1
constexpr int64_t kStagedRow = kStagedColumns * kChannelBlock;
constexpr int64_t kLongestSum = 768;  // tiles; the rounding errors of transformed sums are magnified later

// Sets of panels, one after another. The extra line keeps positions out of each other's cache sets.
struct PanelSets {
  int64_t position_stride, set_size;
  float* data = nullptr;

  PanelSets(const Tiling& tiling, int64_t rows)
      : position_stride(rows * kChannelBlock + kLine), set_size(tiling.positions() * position_stride) {}

  Panels operator[](int64_t set) const { return {data + set * set_size, position_stride}; }
};

// The source's latest rows, with zeros around them. Rows come in pairs, as pooling's gradient does.
class RowRing {
 public:
  RowRing(const WinogradPlan& plan, const Source& source)
      : pixel_stride(round_up(plan.filters.depth, kLanes)),
        plan_(plan),
        source_(source),
        margin_(plan.filters.size / 2),
        slots_(plan.tiling->rows + 4),
        row_size_((plan.tiles_across * plan.tiling->columns + 2 * margin_) * pixel_stride + kLine) {}

  int64_t size() const { return (slots_ + 1) * row_size_; }
  void use(float* memory) { std::fill_n(data_ = memory, size(), 0.0f); }

  // Points `rows` at the input of the row of tiles whose output starts at `top`.
  void advance(int64_t image, int64_t top, const float* (&rows)[kMostPoints]) {
    const int64_t height = plan_.shape.height;
    if (image != image_) image_ = image, next_ = std::max<int64_t>(top - 2, 0);
    for (; next_ < std::min(top + plan_.tiling->rows + margin_, height); next_ += 2) {
      const Patch pair{
          image, next_, 0, 0, std::min<int64_t>(2, height - next_), plan_.shape.width, plan_.filters.depth};
      source_.write(pair,
                    {data_ + next_ % slots_ * row_size_ + margin_ * pixel_stride, row_size_, pixel_stride});
    }
    for (int i = 0; i < plan_.tiling->input_rows(); ++i) {
      const int64_t row = top - margin_ + i;
      rows[i] = data_ + (row >= 0 && row < height ? row % slots_ : slots_) * row_size_;
    }
  }

  const int64_t pixel_stride;

 private:
  const WinogradPlan& plan_;
  const Source& source_;
  int64_t margin_, slots_, row_size_;
  int64_t image_ = -1, next_ = 0;
  float* data_ = nullptr;
};

// One thread's share of a pass.
class Worker {
 public:
  Worker(const WinogradPlan& plan, const WinogradPass& pass, int part)
      : plan_(plan),
        tiling_(*plan.tiling),
        pass_(pass),
        part_(part),
        first_block_(plan.channel_blocks() * (part % plan.channel_parts) / plan.channel_parts),
        last_block_(plan.channel_blocks() * (part % plan.channel_parts + 1) / plan.channel_parts),
        ring_(plan, pass.source),
        inputs_(tiling_, plan.block_tiles),
        results_(tiling_, plan.block_tiles),
        filters_(tiling_, kChannelBlock),
        gradients_(tiling_, kChannelBlock) {}

  // Takes its buffers from `memory`, unless that is null, and returns their size.
  int64_t use(float* memory) {
    const int64_t kept_sets = plan_.keeps_filters ? plan_.depth_blocks() * (last_block_ - first_block_) : 0;
    int64_t size = ring_.size();
    const auto place = [&](PanelSets& panels, int64_t sets) {
      if (memory) panels.data = memory + size;
      size += sets * panels.set_size;
    };
    if (memory) ring_.use(memory);
    place(inputs_, plan_.depth_blocks());
    place(results_, 1);
    place(gradients_, pass_.grad_filters ? kept_sets : 0);
    place(filters_, !plan_.keeps_filters);  // gradients that are not kept pass through here too
    return round_up(size, kLine);
  }

  void run(float* kept_filters, float* grad_filters) {
    if (plan_.keeps_filters) filters_.data = kept_filters;
    grad_filters_ = plan_.filters;
    grad_filters_.data = grad_filters;
    const int tile_part = part_ / plan_.channel_parts;
    const int64_t start = plan_.tiles() * tile_part / plan_.tile_parts;
    const int64_t stop = plan_.tiles() * (tile_part + 1) / plan_.tile_parts;
    for (begin_ = start; begin_ < stop; begin_ = end_) {
      end_ = std::min(begin_ + plan_.block_tiles, stop);
      const bool ends_sum = !plan_.keeps_filters || end_ == stop || summed_ + end_ - begin_ >= kLongestSum;
      expand_inputs();
      list_upcoming(std::min(end_ + plan_.block_tiles, stop));
      for (int64_t block = first_block_; block < last_block_; ++block) {
        if (pass_.grad_filters) add_filter_gradients(block, ends_sum);
        if (pass_.take) convolve(block);
      }
      summed_ = ends_sum ? 0 : summed_ + end_ - begin_;
      has_written_gradients_ |= ends_sum;
    }
  }

 private:
  int block_channels(int64_t block) const {
    return std::min<int64_t>(kChannelBlock, plan_.filters.channels - block * kChannelBlock);
  }

  // Calls body(first tile's index in the block, tiles, patch) for runs of at most `most` tiles in a row.
  template <class Body>
  void for_each_run(int64_t begin, int64_t end, int64_t most, int64_t block, const Body& body) const {
    for (int64_t tile = begin, tiles; tile < end; tile += tiles) {
      const int64_t line = tile / plan_.tiles_across, across = tile % plan_.tiles_across;
      const int64_t top = line % plan_.tiles_down * tiling_.rows, left = across * tiling_.columns;
      tiles = std::min({most, end - tile, plan_.tiles_across - across});
      body(tile - begin, tiles,
           Patch{line / plan_.tiles_down, top, left, block * kChannelBlock,
                 std::min<int64_t>(tiling_.rows, plan_.shape.height - top),
                 std::min(tiles * tiling_.columns, plan_.shape.width - left), block_channels(block)});
    }
  }

  void expand_inputs() {
    for_each_run(begin_, end_, plan_.tiles_across, 0, [&](int64_t first, int64_t tiles, const Patch& patch) {
      const float* rows[kMostPoints];
      ring_.advance(patch.image, patch.top, rows);
      for (int64_t channel = 0; channel < plan_.filters.depth; channel += kChannelBlock) {
        const int vectors = ceil_div(std::min<int64_t>(kChannelBlock, plan_.filters.depth - channel), kLanes);
        for (int64_t tile = 0; tile < tiles; ++tile) {
          const int64_t offset = (patch.left + tile * tiling_.columns) * ring_.pixel_stride + channel;
          tiling_.expand_input(rows, offset, ring_.pixel_stride,
                               inputs_[channel / kChannelBlock].at(first + tile), vectors);
        }
      }
    });
  }

  // The maps that this block's results touch, then the next block's input.
  void list_upcoming(int64_t next_end) {
    upcoming_.clear();
    if (!plan_.keeps_filters) return;
    if (pass_.destination) {
      for_each_run(begin_, end_, plan_.tiles_across, 0,
                   [&](int64_t, int64_t, const Patch& patch) { pass_.destination->list(patch, upcoming_); });
    }
    for_each_run(end_, next_end, plan_.tiles_across, 0, [&](int64_t, int64_t, Patch patch) {
      const int64_t below = std::min(patch.top + patch.rows + 2, plan_.shape.height);
      if (patch.top) patch.top += 2;
      patch.rows = below - patch.top;
      patch.columns = plan_.shape.width;
      if (pass_.forward_input) pass_.forward_input->list(patch, upcoming_);
      if (patch.left == 0) pass_.source.list(patch, upcoming_);
    });
  }

  // Lists the filters that follow these, when each block of them is read just before its product.
  void list_next(const Filters& filters, int64_t depth_block, int64_t block) {
    if (plan_.keeps_filters) return;
    upcoming_.clear();
    if (depth_block == plan_.depth_blocks()) depth_block = 0, ++block;
    filters.block(depth_block * kChannelBlock, (block == last_block_ ? first_block_ : block) * kChannelBlock)
        .list(upcoming_);
  }

  void convolve(int64_t block) {
    for (int64_t depth_block = 0; depth_block < plan_.depth_blocks(); ++depth_block) {
      const Filters filters = plan_.filters.block(depth_block * kChannelBlock, block * kChannelBlock);
      const Panels expanded = filters_[plan_.keeps_filters ? block * plan_.depth_blocks() + depth_block : 0];
      if (!plan_.keeps_filters) expand_filters(tiling_, filters, expanded);
      list_next(plan_.filters, depth_block + 1, block);
      multiply(
          {inputs_[depth_block], expanded, results_[0], tiling_.positions(), static_cast<int>(end_ - begin_),
           static_cast<int>(filters.depth), block_channels(block), false, depth_block > 0},
          upcoming_);
    }
    for_each_run(begin_, end_, kStagedColumns / tiling_.columns, block,
                 [&](int64_t first, int64_t tiles, const Patch& patch) {
                   for (int64_t tile = 0; tile < tiles; ++tile) {
                     tiling_.project_tile(results_[0].at(first + tile),
                                          staged_ + tile * tiling_.columns * kChannelBlock, kStagedRow,
                                          ceil_div(patch.channels, kLanes));
                   }
                   pass_.take(patch, {staged_, kStagedRow, kChannelBlock}, part_);
                 });
  }

  void add_filter_gradients(int64_t block, bool ends_sum) {
    for_each_run(begin_, end_, kStagedColumns / tiling_.columns, block,
                 [&](int64_t first, int64_t tiles, const Patch& patch) {
                   const View staged{staged_, kStagedRow, kChannelBlock};
                   for (int64_t row = 0; row < tiling_.rows; ++row) {
                     std::fill(staged.at(row, row < patch.rows ? patch.columns : 0),
                               staged.at(row, tiles * tiling_.columns), 0.0f);
                   }
                   pass_.forward_input->write(patch, staged);
                   for (int64_t tile = 0; tile < tiles; ++tile) {
                     tiling_.expand_tile(staged.at(0, tile * tiling_.columns), kStagedRow,
                                         results_[0].at(first + tile), ceil_div(patch.channels, kLanes));
                   }
                 });
    for (int64_t depth_block = 0; depth_block < plan_.depth_blocks(); ++depth_block) {
      const Filters target = grad_filters_.block(depth_block * kChannelBlock, block * kChannelBlock);
      const Panels sums = plan_.keeps_filters
                              ? gradients_[(block - first_block_) * plan_.depth_blocks() + depth_block]
                              : filters_[0];
      list_next(grad_filters_, depth_block, block);
      if (!plan_.keeps_filters && depth_block + 1 == plan_.depth_blocks())
        plan_.filters.block(0, block * kChannelBlock).list(upcoming_);
      multiply({inputs_[depth_block], results_[0], sums, tiling_.positions(), static_cast<int>(target.depth),
                static_cast<int>(end_ - begin_), block_channels(block), true, summed_ > 0},
               upcoming_);
      if (ends_sum) project_filters(tiling_, sums, target, has_written_gradients_);
    }
  }

  const WinogradPlan& plan_;
  const Tiling& tiling_;
  const WinogradPass& pass_;
  int part_;
  int64_t first_block_, last_block_;  // of output channels
  int64_t begin_ = 0, end_ = 0;       // the block of tiles in hand
  int64_t summed_ = 0;                // tiles whose gradients are in gradients_
  bool has_written_gradients_ = false;
  Filters grad_filters_{};
  RowRing ring_;
  PanelSets inputs_, results_, filters_, gradients_;
  Prefetcher upcoming_;
  alignas(64) float staged_[(kMostPoints - 2) * kStagedRow]{};
};

void expand_all_filters(const WinogradPlan& plan, const PanelSets& target) {
  const int64_t sets = plan.channel_blocks() * plan.depth_blocks();
  parallel_for(sets, part_count(sets), [&](int, int64_t begin, int64_t end) {
    for (int64_t set = begin; set < end; ++set) {
      const Filters block = plan.filters.block(set % plan.depth_blocks() * kChannelBlock,
                                               set / plan.depth_blocks() * kChannelBlock);
      expand_filters(*plan.tiling, block, target[set]);
    }
  });
}

void add_copies(float* total, const float* copies, int64_t count, int64_t size) {
  parallel_for(size, part_count(size, 1 << 14), [&](int, int64_t begin, int64_t end) {
    for (const float* copy = copies; copy < copies + count * size; copy += size) {
      for (int64_t i = begin; i < end; ++i) total[i] += copy[i];
    }
  });
}

}  // namespace

void run(const WinogradPlan& plan, const WinogradPass& pass, const Queue& queue) {
  PanelSets kept(*plan.tiling, kChannelBlock);
  const bool needs_kept = plan.keeps_filters && pass.take;
  // Threads that share channels each sum the filters' gradient over their own tiles; the first, in place.
  const int64_t copies = pass.grad_filters ? plan.tile_parts - 1 : 0, filter_count = plan.filters.count();
  std::vector<int64_t> offsets{needs_kept ? plan.channel_blocks() * plan.depth_blocks() * kept.set_size : 0};
  for (int part = 0; part < plan.parts(); ++part)
    offsets.push_back(offsets.back() + Worker(plan, pass, part).use(nullptr));
  kept.data = queue.scratch<float>(offsets.back() + copies * filter_count);
  float* grad_copies = kept.data + offsets.back();

  if (needs_kept) expand_all_filters(plan, kept);
  parallel_for(plan.parts(), plan.parts(), [&](int part, int64_t, int64_t) {
    Worker worker(plan, pass, part);
    worker.use(kept.data + offsets[part]);
    const int64_t copy = copies ? part / plan.channel_parts : 0;
    worker.run(kept.data, copy ? grad_copies + (copy - 1) * filter_count : pass.grad_filters);
  });
  if (copies) add_copies(pass.grad_filters, grad_copies, copies, filter_count);
}

}  // namespace dcf
