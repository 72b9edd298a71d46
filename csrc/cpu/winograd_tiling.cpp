#include "cpu/winograd_tiling.h"

#include "cpu/winograd_algebra.h"

namespace dcf {
namespace {

// Values laid out as a grid. The barrier stops the compiler from keeping every element's address in memory.
template <class Float>
struct Grid {
  Float* data;
  int64_t row_stride, column_stride;

  DCF_INLINE Float* row(int index) const {
    Float* start = data + index * row_stride;
    asm volatile("" : "+r"(start));
    return start;
  }
};

struct RowPointers {
  const float* const* rows;
  int64_t offset, column_stride;

  DCF_INLINE const float* row(int index) const { return rows[index] + offset; }
};

// Applies Across to each row of the source, then Down to each column of the result.
template <class Down, class Across, class From>
DCF_INLINE void transform(From source, Grid<float> target, int vectors) {
  for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
    Vec half[Across::kOut][Down::kIn];
    DCF_UNROLL
    for (int row = 0; row < Down::kIn; ++row) {
      Vec in[Across::kIn], out[Across::kOut];
      const float* start = source.row(row) + lane;
      DCF_UNROLL
      for (int column = 0; column < Across::kIn; ++column)
        in[column] = load(start + column * source.column_stride);
      Across::apply(in, out);
      DCF_UNROLL
      for (int column = 0; column < Across::kOut; ++column) half[column][row] = out[column];
    }
    const Grid<float> columns{target.data + lane, target.column_stride, target.row_stride};
    DCF_UNROLL
    for (int column = 0; column < Across::kOut; ++column) {
      Vec out[Down::kOut];
      Down::apply(half[column], out);
      float* start = columns.row(column);
      DCF_UNROLL
      for (int row = 0; row < Down::kOut; ++row) store(start + row * columns.column_stride, out[row]);
    }
  }
}

template <int size, int rows, int columns>
struct Transforms {
  static constexpr int kDown = rows + size - 1, kAcross = columns + size - 1;
  using Down = Winograd<kDown>;
  using Across = Winograd<kAcross>;

  static Grid<float> grid(Panels panels) {
    return {panels.data, kAcross * panels.position_stride, panels.position_stride};
  }

  static void expand_input(const float* const* source, int64_t offset, int64_t pixel_stride, Panels target,
                           int vectors) {
    transform<typename Down::ExpandOverlapping, typename Across::ExpandOverlapping>(
        RowPointers{source, offset, pixel_stride}, grid(target), vectors);
  }

  static void expand_tile(const float* source, int64_t row_stride, Panels target, int vectors) {
    transform<typename Down::template Expand<rows, false>, typename Across::template Expand<columns, false>>(
        Grid<const float>{source, row_stride, kChannelBlock}, grid(target), vectors);
  }

  static void project_tile(Panels source, float* target, int64_t row_stride, int vectors) {
    transform<typename Down::template Project<rows, false>,
              typename Across::template Project<columns, false>>(
        grid(source), {target, row_stride, kChannelBlock}, vectors);
  }

  static void expand_filter(const float* source, Panels target, int vectors) {
    transform<typename Down::template Expand<size, true>, typename Across::template Expand<size, true>>(
        Grid<const float>{source, size * kChannelBlock, kChannelBlock}, grid(target), vectors);
  }

  static void project_filter(Panels source, float* target, int vectors) {
    transform<typename Down::template Project<size, true>, typename Across::template Project<size, true>>(
        grid(source), {target, size * kChannelBlock, kChannelBlock}, vectors);
  }

  static constexpr Tiling kTiling{size,        rows,         columns,       expand_input,
                                  expand_tile, project_tile, expand_filter, project_filter};
};

// Larger tiles would round too coarsely: 6x6 for 3x3 filters errs by 1e-5 of the largest output in places.
constexpr Tiling kTilings[] = {Transforms<3, 6, 4>::kTiling, Transforms<3, 4, 4>::kTiling,
                               Transforms<3, 4, 2>::kTiling, Transforms<3, 2, 2>::kTiling,
                               Transforms<5, 4, 2>::kTiling, Transforms<5, 4, 4>::kTiling};

}  // namespace

std::span<const Tiling> tilings() { return kTilings; }

}  // namespace dcf
