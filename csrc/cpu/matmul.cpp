#include "cpu/matmul.h"

#include <array>
#include <utility>

#include "cpu/patch.h"
#include "cpu/vector_math.h"

namespace dcf {
namespace {

constexpr int kLine = 16;  // floats in a line of the cache
constexpr int kRows = 6;   // of the result, held in registers at once
// The right operand is copied, a block at a time, into strips that stay in L2. The left is read in place,
// unless it is transposed: then its values would be a whole stride apart, and compete for one cache set.
constexpr int64_t kBlockDepth = 256, kBlockColumns = 256, kLeftPanel = 48, kBlockRows = 4 * kLeftPanel;
// A result this small has too few tiles to share, so threads share the depth and add up their results.
constexpr int64_t kSmallResult = 1 << 16;
constexpr int64_t kFloatsPerThread = kBlockDepth * (kBlockColumns + kBlockRows) + kSmallResult;
constexpr int64_t kLeastProductsPerThread = 1 << 19;

// Copies stored rows and columns to panels of `width` columns, one panel after another.
template <int width>
void pack(const Matrix& source, Range rows, Range columns, float* target) {
  constexpr int kAhead = 4;
  for (int64_t row = 0; row < rows.size(); ++row) {
    const float* values = source.row(rows.begin + row) + columns.begin;
    const float* upcoming = source.row(std::min(rows.begin + row + kAhead, rows.end - 1)) + columns.begin;
    for_each_vector(columns.size(), [&](int64_t column, int lanes) {
      __builtin_prefetch(upcoming + column);
      float* panel = target + column / width * width * rows.size();
      store(panel + row * width + column % width, load_first(values + column, lanes));
    });
  }
}

// As `pack<kStrip>`, from a source that is stored transposed.
void pack_transposed(const Matrix& source, Range rows, Range columns, float* target) {
  for (int64_t column = 0; column < columns.size(); column += kStrip) {
    copy_transposed(source, rows, columns.from(columns.begin + column, kStrip), target + column * rows.size(),
                    kStrip, kLanes);
  }
}

// A part of the result that stays in registers. One that overhangs the last row repeats it.
struct Tile {
  const float* left[kRows];
  float* result[kRows];
  const float* right;
  int64_t column, depth, left_step, right_step, lookahead;
  int rows, last_lanes;
  bool adds;
};

// With `fetches`, each step of the depth also fetches a line of `upcoming`, if that is not empty.
template <int vectors, bool fetches = false>
DCF_INLINE void multiply_tile(const Tile& tile, Prefetcher::Span upcoming = {}) {
  const int64_t left_step = tile.left_step;
  const float* left[kRows];
  Vec sums[kRows * vectors];
  DCF_UNROLL
  for (int row = 0; row < kRows; ++row) left[row] = tile.left[row];
  DCF_UNROLL
  for (int i = 0; i < kRows * vectors; ++i) {
    sums[i] = Vec{};
    __builtin_prefetch(tile.result[i / vectors] + tile.column + i % vectors * kLanes + tile.lookahead, 0, 2);
  }
  const float* right = tile.right;
  int64_t at = 0;
  const float* line = upcoming.size ? upcoming.start : right;
  const int64_t line_step = upcoming.size ? kLine : 0;
  do {
    if (fetches) __builtin_prefetch(line, 0, 2), line += line_step;
    Vec factors[vectors];
    DCF_UNROLL
    for (int v = 0; v < vectors; ++v) factors[v] = load(right + v * kLanes);
    DCF_UNROLL
    for (int i = 0; i < kRows * vectors; ++i) sums[i] += left[i / vectors][at] * factors[i % vectors];
    right += tile.right_step, at += left_step;
  } while (at != tile.depth * left_step);
  DCF_UNROLL
  for (int i = 0; i < kRows * vectors; ++i) {
    if (i / vectors >= tile.rows) break;
    float* place = tile.result[i / vectors] + tile.column + i % vectors * kLanes;
    const int lanes = i % vectors == vectors - 1 ? tile.last_lanes : kLanes;
    store_first(place, tile.adds ? sums[i] + load_first(place, lanes) : sums[i], lanes);
  }
}

template <int vectors>
void multiply_one_tile(const Tile& tile) {
  multiply_tile<vectors>(tile);
}

// Every row of the result, for `vectors` from `column` on.
template <int vectors>
void multiply_strip(const CachedProduct& product, int64_t column, int last_lanes) {
  const CachedProduct op = product;
  Tile tile{.right = op.right + column,
            .column = column,
            .depth = op.depth,
            .left_step = op.left_step,
            .right_step = op.right_stride,
            .lookahead = op.lookahead,
            .last_lanes = last_lanes,
            .adds = op.adds};
  for (int64_t first = 0; first < op.rows; first += kRows) {
    tile.rows = std::min<int64_t>(kRows, op.rows - first);
    DCF_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = std::min(first + i, op.rows - 1);
      tile.left[i] = op.left + row * op.left_stride;
      tile.result[i] = op.result + row * op.result_stride;
    }
    multiply_tile<vectors, true>(tile,
                                 op.upcoming ? op.upcoming->take(op.depth * kLine) : Prefetcher::Span{});
  }
}

constexpr auto kKernels = []<int... index>(std::integer_sequence<int, index...>) {
  return std::array{multiply_one_tile<index + 1>...};
}(std::make_integer_sequence<int, kStripVectors>{});

constexpr auto kStripKernels = []<int... index>(std::integer_sequence<int, index...>) {
  return std::array{multiply_strip<index + 1>...};
}(std::make_integer_sequence<int, kStripVectors>{});

void multiply_block(const Matmul& op, Range rows, Range depths, Range columns, bool adds, const float* right,
                    const float* packed_left) {
  Tile tile{.depth = depths.size(),
            .left_step = op.left.is_transposed ? kLeftPanel : 1,
            .right_step = kStrip,
            .adds = adds};
  for (int64_t first = rows.begin; first < rows.end; first += kRows) {
    tile.rows = std::min<int64_t>(kRows, rows.end - first);
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = std::min(first + i, rows.end - 1), own = row - rows.begin;
      tile.result[i] = op.result.row(row) + columns.begin;
      tile.left[i] = op.left.is_transposed
                         ? packed_left + own / kLeftPanel * kLeftPanel * tile.depth + own % kLeftPanel
                         : op.left.row(row) + depths.begin;
    }
    for (tile.column = 0; tile.column < columns.size(); tile.column += kStrip) {
      const int width = std::min<int64_t>(kStrip, columns.size() - tile.column);
      const int vectors = ceil_div(width, kLanes);
      tile.right = right + tile.column * tile.depth;
      tile.last_lanes = width - (vectors - 1) * kLanes;
      kKernels[vectors - 1](tile);
    }
  }
}

void multiply_part(const Matmul& op, Range all_rows, Range all_depths, Range all_columns, float* memory) {
  float *right = memory, *left = memory + kBlockDepth * kBlockColumns;
  for (int64_t column = all_columns.begin; column < all_columns.end; column += kBlockColumns) {
    for (int64_t depth = all_depths.begin; depth < all_depths.end; depth += kBlockDepth) {
      const Range columns = all_columns.from(column, kBlockColumns),
                  depths = all_depths.from(depth, kBlockDepth);
      (op.right.is_transposed ? pack_transposed : pack<kStrip>)(op.right, depths, columns, right);
      for (int64_t row = all_rows.begin; row < all_rows.end; row += kBlockRows) {
        const Range rows = all_rows.from(row, kBlockRows);
        if (op.left.is_transposed) pack<kLeftPanel>(op.left, depths, rows, left);
        multiply_block(op, rows, depths, columns, op.adds || depth > all_depths.begin, right, left);
      }
    }
  }
}

// The part-th of `parts` ranges of [0, size) that begin at multiples of `unit`.
Range share(int64_t size, int64_t unit, int part, int parts) {
  const int64_t units = ceil_div(size, unit);
  return {units * part / parts * unit, std::min(size, units * (part + 1) / parts * unit)};
}

void multiply_by_depth(const Matmul& op, int parts, float* memory) {
  const auto partial = [&](int part) {
    return Matrix(memory + (part + 1) * kFloatsPerThread - kSmallResult, op.columns);
  };
  parallel_for(op.depth, parts, [&](int part, int64_t begin, int64_t end) {
    Matmul own = op;
    if (part > 0) own.result = partial(part), own.adds = false;
    multiply_part(own, {0, op.rows}, {begin, end}, {0, op.columns}, memory + part * kFloatsPerThread);
  });
  parallel_for(op.rows, parts, [&](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int part = 1; part < parts; ++part) {
        float *sum = op.result.row(row), *term = partial(part).row(row);
        for (int64_t column = 0; column < op.columns; ++column) sum[column] += term[column];
      }
    }
  });
}

// Threads that share the columns each pack less, and those that share the rows read less of the left.
int count_column_parts(const Matmul& op, int parts) {
  constexpr int64_t kRowsPerPack = 12;  // packing a column takes as long as multiplying this many rows by it
  const auto cost = [&](int across) {
    const int64_t rows = ceil_div(op.rows, parts / across),
                  columns = round_up(ceil_div(op.columns, across), kStrip);
    return (rows + kRowsPerPack) * (columns + kRowsPerPack);
  };
  int best = 1;
  for (int across = 2; across <= parts; ++across) best = cost(across) < cost(best) ? across : best;
  return best;
}

}  // namespace

void copy_transposed(const Matrix& source, Range rows, Range columns, float* target, int64_t stride,
                     int64_t vector_stride) {
  for (int64_t column = 0; column < columns.size(); column += kLanes) {
    const float* stored[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      stored[lane] = source.row(std::min(columns.begin + column + lane, columns.end - 1)) + rows.begin;
    float* strip = target + column / kLanes * vector_stride;
    for_each_vector(rows.size(), [&](int64_t row, int count) {
      Vec square[kLanes];
      DCF_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = load_first(stored[lane] + row, count);
        __builtin_prefetch(stored[lane] + row + kLanes * source.stride, 0, 2);
      }
      transpose(square);
      DCF_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane < count) store(strip + (row + lane) * stride, square[lane]);
      }
    });
  }
}

void multiply_in_cache(const CachedProduct& op) {
  // Strips of even widths: a narrow one would leave too few sums to hide the latency of a product.
  const int64_t vectors = ceil_div(op.columns, kLanes), strips = ceil_div(vectors, kStripVectors);
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t first = vectors * strip / strips, count = vectors * (strip + 1) / strips - first;
    kStripKernels[count - 1](op, first * kLanes,
                             std::min<int64_t>(kLanes, op.columns - (first + count - 1) * kLanes));
  }
}

Multiplier::Multiplier(const Queue& queue)
    : threads_(thread_count()), memory_(queue.scratch<float>(threads_ * kFloatsPerThread)) {}

void Multiplier::operator()(const Matmul& op) const {
  const int parts = std::min(threads_, part_count(op.rows * op.depth * op.columns, kLeastProductsPerThread));
  if (parts > 1 && op.rows * op.columns <= kSmallResult && op.depth >= parts * kBlockDepth &&
      op.left.is_transposed)
    return multiply_by_depth(op, parts, memory_);
  const int across = count_column_parts(op, parts), down = parts / across;
  parallel_for(down * across, down * across, [&](int part, int64_t, int64_t) {
    const Range rows = share(op.rows, kRows, part / across, down);
    const Range columns = share(op.columns, kStrip, part % across, across);
    multiply_part(op, rows, {0, op.depth}, columns, memory_ + part * kFloatsPerThread);
  });
}

}  // namespace dcf
