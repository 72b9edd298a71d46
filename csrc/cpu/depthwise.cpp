// Each thread keeps the last few rows in a ring, finished and padded, with one plane for each vector of
// channels. An inverted residual's expanded map is computed straight into that ring, and is never stored.
#include <utility>

#include "cpu/matmul.h"
#include "cpu/stage.h"

namespace dcf {
namespace {

// Columns whose sums stay in registers: forwards, backwards, and in what is left of a row.
constexpr int kForwardColumns = 10, kBackwardColumns = kStripVectors == 4 ? 8 : 4, kFewColumns = 4;
constexpr int kLargestSize = 5;
constexpr int64_t kPixelsAtOnce = 48;
// An expansion of more values than this goes through one image at a time, so that x stays in cache.
constexpr int64_t kLargeImage = 1 << 16;

struct Ring {
  float* data;
  int64_t slots, vectors, plane;  // a plane's length is in vectors

  int64_t size() const { return slots * vectors * plane * kLanes; }
  Pixels row(int64_t index) const {
    return {data + index % slots * vectors * plane * kLanes, kLanes, plane * kLanes};
  }
};

// The rows of a ring that one row of results takes in, each with the first tap of its row of the filter.
struct Window {
  const Vec* rows[kLargestSize];
  int taps[kLargestSize];
  int count = 0;
  // From a result to memory that the next row needs. Arithmetic hides the wait for it.
  int64_t lookahead = 0;
  const float* upcoming = nullptr;  // the next row of x, in the backward pass

  void add(const float* row, int tap) {
    rows[count] = reinterpret_cast<const Vec*>(row), taps[count++] = tap;
  }
};

// Calls body(size, stride) with the filters' size and the stride across as compile-time constants.
template <class Body>
void with_geometry(const Stage& op, const Body& body) {
  const auto with_size = [&](auto size) {
    if (op.across.stride == 1) return body(size, std::integral_constant<int, 1>{});
    body(size, std::integral_constant<int, 2>{});
  };
  op.across.size == 3 ? with_size(std::integral_constant<int, 3>{})
                      : with_size(std::integral_constant<int, 5>{});
}

// (taps, channels), from the stored (channels, taps).
void pack_filters(const Stage& op, int64_t first_channel, int64_t channels, const Pixels& target) {
  copy_transposed(Matrix(op.filters, op.taps()), {0, op.taps()}, {first_channel, first_channel + channels},
                  target.data, target.stride, target.vector_stride);
}

// Keeps a value in a register. The compiler would load it again for each product, and loads are the limit.
DCF_INLINE Vec held(Vec value) {
#ifdef __AVX__
  asm("" : "+v"(value));
#endif
  return value;
}

template <int columns>
DCF_INLINE void store_sums(const Vec (&sums)[columns], int64_t begin, int64_t end, int64_t vector, int lanes,
                           const Pixels& target) {
  if (begin == 0 && end == columns && lanes == kLanes) {
    DCF_UNROLL
    for (int i = 0; i < columns; ++i) store(target.at(i, vector), sums[i]);
    return;
  }
  Vec copies[columns];
  DCF_UNROLL
  for (int i = 0; i < columns; ++i) copies[i] = sums[i];
  for (int64_t i = begin; i < end; ++i) store_first(target.at(i - begin, vector), copies[i], lanes);
}

template <int size, int stride, int columns>
void convolve_columns(const Window& window, int64_t plane, const Pixels& filters, int64_t column,
                      int64_t count, int64_t channels, const Pixels& results) {
  const Pixels target = results.local();
  for_each_vector(channels, [&](int64_t channel, int lanes) __attribute__((always_inline)) {
    const int64_t vector = channel / kLanes;
    Vec sums[columns];
    DCF_UNROLL
    for (int i = 0; i < columns; ++i)
      sums[i] = Vec{}, __builtin_prefetch(target.at(i, vector) + window.lookahead, 0, 2);
    for (int row = 0; row < window.count; ++row) {
      const Vec* inputs = window.rows[row] + vector * plane + column * stride;
      Vec weights[size];
      DCF_UNROLL
      for (int tap = 0; tap < size; ++tap)
        weights[tap] = load(filters.at(window.taps[row], vector) + tap * kLanes);
      DCF_UNROLL
      for (int at = 0; at < (columns - 1) * stride + size; ++at) {
        const Vec input = held(inputs[at]);
        DCF_UNROLL
        for (int tap = 0; tap < size; ++tap) {
          const int i = (at - tap) / stride;
          if (at >= tap && (at - tap) % stride == 0 && i < columns) sums[i] += input * weights[tap];
        }
      }
    }
    store_sums(sums, 0, count, vector, lanes, target);
  });
}

void convolve_row(const Stage& op, const Ring& ring, const Pixels& filters, int64_t row, int64_t channels,
                  const Pixels& target) {
  Window window;
  window.lookahead = op.output.width * target.stride;
  for (int tap = 0; tap < op.down.size; ++tap) {
    const int64_t source = row * op.down.stride - op.down.padding + tap;
    if (source >= 0 && source < op.input.height) window.add(ring.row(source).data, tap * op.across.size);
  }
  with_geometry(op, [&](auto size, auto stride) {
    for (int64_t column = 0, count; column < op.output.width; column += count) {
      const bool is_long = op.output.width - column > 2 * kFewColumns;
      count = std::min<int64_t>(op.output.width - column, is_long ? kForwardColumns : kFewColumns);
      const auto kernel = is_long ? convolve_columns<size, stride, kForwardColumns>
                                  : convolve_columns<size, stride, kFewColumns>;
      kernel(window, ring.plane, filters, column, count, channels, target.from(column));
    }
  });
}

// Puts rows of the convolution's input in the ring. `run` gives the image and the channels.
void fill_ring(const Stage& op, const Activator& activator, Run run, Range rows, const Pixels& expansion,
               const Pixels& expanded, const Ring& ring) {
  const int64_t width = op.input.width, end = rows.end * width;
  const Pixels image = Pixels(op.x, op.x_channels).from(run.image * op.input.height * width);
  for (int64_t first = rows.begin * width, last; first < end; first = last) {
    last = op.expansion ? std::min(first + kPixelsAtOnce, end) : end;
    Pixels source = image.from(first);
    if (op.expansion) {
      multiply_in_cache({source.data, source.stride, 1, expansion.data, expansion.stride, expanded.data,
                         expanded.stride, last - first, op.x_channels, run.channels});
      source = expanded;
    }
    for (int64_t pixel = first; pixel < last; pixel += run.pixels) {
      run.pixels = std::min(last - pixel, width - pixel % width);
      activator.apply(run, source.from(pixel - first),
                      ring.row(pixel / width).from(op.across.padding + pixel % width));
    }
  }
}

// Into how many bands of rows to cut each of `tasks`, so that the parts get even shares.
int64_t count_bands(int64_t tasks, int parts, int64_t height) {
  return tasks % parts == 0 || tasks >= 6 * parts ? 1 : std::min<int64_t>(parts, height);
}

// The columns are in padded coordinates, from a multiple of the stride. Only [begin, end) of them are stored.
template <int size, int stride, int columns>
void differentiate_columns(const Window& window, int64_t plane, const Pixels& filters,
                           const Pixels& grad_filters, const Pixels& inputs, int64_t column, int64_t begin,
                           int64_t end, int64_t channels, const Pixels& results) {
  const Pixels target = results.local();
  for_each_vector(channels, [&](int64_t channel, int lanes) __attribute__((always_inline)) {
    const int64_t vector = channel / kLanes;
    Vec values[columns], sums[columns];
    DCF_UNROLL
    for (int i = 0; i < columns; ++i) {
      values[i] = load(inputs.at(column, vector) + i * kLanes), sums[i] = Vec{};
      if (target.data) __builtin_prefetch(target.at(i, vector) + window.lookahead, 0, 2);
      __builtin_prefetch(window.upcoming + column * channels + (vector * columns + i) * kLanes, 0, 2);
    }
    for (int row = 0; row < window.count; ++row) {
      const Vec* gradients = window.rows[row] + vector * plane + column / stride;
      Vec weights[size], products[size];
      DCF_UNROLL
      for (int tap = 0; tap < size; ++tap)
        weights[tap] = load(filters.at(window.taps[row], vector) + tap * kLanes), products[tap] = Vec{};
      DCF_UNROLL
      for (int at = -(size - 1) / stride; at * stride < columns; ++at) {
        const Vec gradient = held(gradients[at]);
        DCF_UNROLL
        for (int tap = 0; tap < size; ++tap) {
          const int i = at * stride + tap;
          if (i >= 0 && i < columns)
            sums[i] += gradient * weights[tap], products[tap] += gradient * values[i];
        }
      }
      DCF_UNROLL
      for (int tap = 0; tap < size; ++tap) {
        float* total = grad_filters.at(window.taps[row], vector) + tap * kLanes;
        store(total, load(total) + products[tap]);
      }
    }
    if (target.data) store_sums(sums, begin, end, vector, lanes, target);
  });
}

// For one row of the input. The ring holds the output's gradient, after a margin of zeros.
void differentiate_row(const Stage& op, const Ring& ring, const Pixels& filters, const Pixels& grad_filters,
                       const Pixels& inputs, int64_t row, const Pixels& x, const Pixels& target) {
  Window window;
  window.lookahead = op.input.width * target.stride;
  window.upcoming = x.at(op.input.width - op.across.padding);
  for (int tap = 0; tap < op.down.size; ++tap) {
    const int64_t offset = row + op.down.padding - tap, source = offset / op.down.stride;
    if (offset >= 0 && offset % op.down.stride == 0 && source < op.output.height)
      window.add(ring.row(source).at(kLargestSize), tap * op.across.size);
  }
  const int64_t left = op.across.padding, right = left + op.input.width;
  with_geometry(op, [&](auto size, auto stride) {
    for (int64_t column = left / stride * stride, count; column < right; column += count) {
      const bool is_long = right - column > kFewColumns;
      count = std::min<int64_t>(right - column, is_long ? kBackwardColumns : kFewColumns);
      const auto kernel = is_long ? differentiate_columns<size, stride, kBackwardColumns>
                                  : differentiate_columns<size, stride, kFewColumns>;
      const int64_t begin = std::max<int64_t>(left - column, 0);
      kernel(window, ring.plane, filters, grad_filters, inputs, column, begin, count, op.input.channels,
             target.from(column + begin - left));
    }
  });
}

}  // namespace

void depthwise_forward(const Stage& op, const StageResults& results) {
  const MapShape &input = op.input, &output = op.output;
  // An expansion is made a slice of channels at a time, so that its filters stay in cache.
  const int64_t vectors = ceil_div(input.channels, kLanes),
                slices = op.expansion ? ceil_div(vectors, kStripVectors) : 1;
  const int64_t slice_vectors = ceil_div(vectors, slices), row = slice_vectors * kLanes;
  const int parts = map_parts(input);
  const int64_t bands = count_bands(input.batch * slices, parts, output.height), pieces = input.batch * bands;
  const int64_t rows_at_once = std::min(ceil_div(kPixelsAtOnce, output.width), output.height);
  const int64_t reach = (output.width + kFewColumns) * op.across.stride + op.across.size;
  const Ring layout{nullptr, std::min((rows_at_once - 1) * op.down.stride + op.down.size, input.height),
                    slice_vectors, std::max(reach, op.across.padding + input.width) | 1};
  const int64_t expansion_rows = op.expansion ? op.x_channels + kPixelsAtOnce : 0;
  Workspace memory(parts, layout.size() + (op.taps() + expansion_rows) * row);
  const Activator activator(op.before, input.channels);
  StageWriter writer(output, results, parts, bands);
  const bool by_image = input.height * input.width * input.channels > kLargeImage;

  parallel_for(pieces * slices, parts, [&](int part, int64_t begin, int64_t end) {
    Ring ring = layout;
    ring.data = memory[part];
    const Pixels filters(ring.data + ring.size(), kLanes, op.taps() * kLanes);
    const Pixels expansion(filters.data + op.taps() * row, row);
    const Pixels expanded = op.expansion ? expansion.from(op.x_channels) : Pixels();
    for (int64_t task = begin, packed = -1; task < end; ++task) {
      const int64_t slice = by_image ? task % slices : task / pieces,
                    piece = by_image ? task / slices : task % pieces;
      const int64_t first = vectors * slice / slices * kLanes;
      const int64_t channels = std::min(vectors * (slice + 1) / slices * kLanes, input.channels) - first;
      if (std::exchange(packed, slice) != slice) {
        pack_filters(op, first, channels, filters);
        if (op.expansion) {
          copy_transposed(Matrix(op.expansion, op.x_channels), {0, op.x_channels}, {first, first + channels},
                          expansion.data, row, kLanes);
        }
      }
      Run run{piece / bands, 0, first, channels};
      const Range band{output.height * (piece % bands) / bands, output.height * (piece % bands + 1) / bands};
      int64_t filled = std::max<int64_t>(band.begin * op.down.stride - op.down.padding, 0);
      for (int64_t top = band.begin; top < band.end; top += rows_at_once) {
        const Range rows = band.from(top, rows_at_once);
        const int64_t needed =
            std::min((rows.end - 1) * op.down.stride - op.down.padding + op.down.size, input.height);
        fill_ring(op, activator, run, {filled, needed}, expansion, expanded, ring);
        filled = std::max(filled, needed);
        const int64_t pixel = (run.image * output.height + top) * output.width;
        const Pixels target = Pixels(results.y + first, output.channels).from(pixel);
        for (int64_t i = 0; i < rows.size(); ++i)
          convolve_row(op, ring, filters, top + i, channels, target.from(i * output.width));
        run.pixels = rows.size() * output.width;
        writer.finish(part, piece, pixel, run);
      }
    }
  });
  writer.close();
}

void depthwise_backward(const Stage& op, const StageGradients& gradients) {
  const MapShape &input = op.input, &output = op.output;
  const int64_t channels = input.channels, vectors = ceil_div(channels, kLanes), taps = op.taps();
  const int parts = map_parts(input);
  const int64_t bands = count_bands(input.batch, parts, input.height);
  const int64_t plane = (op.across.padding + input.width + kBackwardColumns) | 1;
  const Ring layout{nullptr, std::min(ceil_div(op.down.size, op.down.stride), output.height), vectors,
                    (kLargestSize + std::max(output.width, plane / op.across.stride + 1)) | 1};
  Workspace packed(1, taps * vectors * kLanes),
      memory(parts, layout.size() + (2 * plane + taps) * vectors * kLanes);
  const Pixels filters(packed[0], kLanes, taps * kLanes);
  pack_filters(op, 0, channels, filters);
  const Activator activator(op.before, channels);
  const GradientReader reader(output, gradients);
  ChannelSums norm_sums(parts, 2, channels), filter_sums(parts, taps, channels);

  parallel_for(input.batch * bands, parts, [&](int part, int64_t begin, int64_t end) {
    Ring ring = layout;
    ring.data = memory[part];
    const Pixels inputs(ring.data + ring.size(), kLanes, plane * kLanes);
    const Pixels slopes(inputs.at(0, vectors), kLanes, plane * kLanes);
    const Pixels grad_filters(slopes.at(0, vectors), kLanes, taps * kLanes);
    int64_t summed = 0;
    for (int64_t task = begin; task < end; ++task) {
      const Run run{task / bands, input.width, 0, channels}, output_run{run.image, output.width, 0, channels};
      const Range band{input.height * (task % bands) / bands, input.height * (task % bands + 1) / bands};
      int64_t filled =
          ceil_div(std::max<int64_t>(band.begin + op.down.padding - op.down.size + 1, 0), op.down.stride);
      for (int64_t row = band.begin; row < band.end; ++row) {
        for (; filled < std::min((row + op.down.padding) / op.down.stride + 1, output.height); ++filled)
          reader.read((run.image * output.height + filled) * output.width, output_run,
                      ring.row(filled).from(kLargestSize));
        const int64_t pixel = (run.image * input.height + row) * input.width;
        const Pixels x = Pixels(op.x, channels).from(pixel),
                     target = Pixels(gradients.grad_x, channels).from(pixel);
        activator.apply_with_slopes(run, x, inputs.from(op.across.padding), slopes);
        differentiate_row(op, ring, filters, grad_filters, inputs, row, x, target);
        if (target.data && !activator.is_identity())
          activator.pass_gradient(run, x, slopes, target, {}, target, norm_sums, part);
        // Sums of floats stay short, so that large maps lose no precision.
        constexpr int64_t kLongestSum = 4096;
        summed += input.width;
        if (summed < kLongestSum && (task < end - 1 || row < band.end - 1)) continue;
        for (int64_t i = 0; i < taps * vectors; ++i)
          filter_sums.add(part, i % taps, i / taps * kLanes, widen(load(grad_filters.at(i))));
        std::fill_n(grad_filters.data, taps * vectors * kLanes, 0.0f);
        summed = 0;
      }
    }
  });
  activator.record(norm_sums, gradients.before);
  for (int64_t tap = 0; gradients.grad_filters && tap < taps; ++tap) {
    for (int64_t channel = 0; channel < channels; ++channel)
      gradients.grad_filters[channel * taps + tap] = static_cast<float>(filter_sums.total(tap, channel));
  }
}

}  // namespace dcf
