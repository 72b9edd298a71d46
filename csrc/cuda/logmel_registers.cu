// Log-mel with the FFT in registers, half a warp or less per frame.
//
// A frame's n_fft / 2 = M complex points are a matrix. Lanes transform its columns, swap them for rows
// through shared memory, and transform those. Lane l takes rows l and Rows - l, which hold bins k and M - k:
// the step from the complex to the real transform needs no second exchange. Then the block's threads regroup,
// one per frame and mel band.
#include "cuda/logmel_registers.h"

#include "cuda/logmel_source.cuh"

namespace dcf {
namespace {

using Point = Complex<float>;
constexpr int kThreads = 128;

DCF_DEVICE Point load_point(const void* source) {
  const float2 pair = __ldg(static_cast<const float2*>(source));
  return {pair.x, pair.y};
}

// A block's shared memory. The filter bank follows it.
template <int Rows, int Columns>
struct Layout {
  static constexpr int kRows = Rows, kColumns = Columns, kPoints = Rows * Columns;
  static constexpr int kLanes = ceil_div(Rows, 2), kTurns = ceil_div(Columns, kLanes);
  static constexpr int kPerWarp = kWarp / kLanes, kFrames = kThreads / kWarp * kPerWarp;
  // An odd number of 16-byte packets, so that lanes read their rows from different banks.
  static constexpr int kRowPitch = round_up(Columns, 2) | 2;
  static constexpr int kBlocksPerMultiprocessor = Rows * kTurns > 48 ? 2 : Rows * kTurns > 32 ? 3 : 4;
  static_assert(Rows % 2 == 1 || Columns % 2 == 0);

  // A lane reads two consecutive values of its own at a time.
  template <int Values>
  struct Table {
    Packet<Point, 2> pairs[ceil_div(Values, 2)][kLanes];
    DCF_DEVICE Point at(int lane, int value) const {
      return load_packet<2>(&pairs[value / 2][lane][0])[value % 2];
    }
    DCF_DEVICE void set(int lane, int value, Point point) { pairs[value / 2][lane][value % 2] = point; }
  };
  Table<Rows> window[kTurns], twiddles[kTurns];
  Table<Columns> roots;
  alignas(128) float frames[kFrames][round_up(2 * Rows * kRowPitch, 32) + 32];

  static size_t bytes(const FilterBank& bank) {
    return sizeof(Layout) + (bank.bands ? bank.size * sizeof(Band) + bank.weight_count * sizeof(float) : 0);
  }
  DCF_DEVICE Band* bands() { return reinterpret_cast<Band*>(this + 1); }
  DCF_DEVICE float* weights(const FilterBank& bank) { return reinterpret_cast<float*>(bands() + bank.size); }

  // Both are staggered, to spread a warp's frames over the banks.
  DCF_DEVICE Point* matrix(int slot) {
    return reinterpret_cast<Point*>(frames[slot] + slot % kPerWarp * round_up(2 * kLanes, 4) % 32);
  }
  DCF_DEVICE float* spectrum(int slot) {
    return frames[slot] +
           (slot % kPerWarp * (kPerWarp == 3 ? 12 : kWarp / kPerWarp) + slot / kPerWarp * 4) % 32;
  }

  // Lane 0's rows, 0 and the middle one if there is one, each pair up with themselves.
  static DCF_DEVICE constexpr bool is_middle_pair(int pair) { return Rows % 2 == 0 && 2 * pair >= Columns; }
  static DCF_DEVICE int bin(int lane, int pair) {
    return (lane == 0 && is_middle_pair(pair) ? kLanes : lane) + Rows * pair;
  }

  DCF_DEVICE void fill_tables(const LogMel& op) {
    const float gain = op.dtype == DType::int16 ? 0.5f * kInt16Scale : 0.5f;  // split_real doubles
#pragma unroll 4
    for (int point = threadIdx.x; point < kPoints; point += kThreads) {
      const int row = point / Columns, column = point % Columns, pair = point / kLanes % Columns;
      window[column / kLanes].set(column % kLanes, row, scaled(load_point(op.window + 2 * point), gain));
      twiddles[column / kLanes].set(column % kLanes, row, load_point(op.twiddles + 2 * row * column));
      const Point root = load_point(op.twiddles + bin(point % kLanes, pair));
      if (point < kLanes * Columns) roots.set(point % kLanes, pair, root);
    }
    if (!op.filters.bands) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < op.filters.size; i += kThreads) bands()[i] = op.filters.bands[i];
#pragma unroll 2
    for (int i = 4 * threadIdx.x; i < op.filters.weight_count; i += 4 * kThreads) {
      store_packet(weights(op.filters) + i, load_packet<4>(op.filters.weights + i));
    }
  }
};

// One lane's columns of a frame.
template <class Shared>
struct Columns {
  static constexpr int kRows = Shared::kRows, kLanes = Shared::kLanes, kTurns = Shared::kTurns;
  Point values[kTurns][kRows];
  bool is_loaded;

  // A lane that has no column in the last turn repeats the last one.
  static DCF_DEVICE int column(int lane, int turn) {
    return (turn + 1) * kLanes > Shared::kColumns ? min(turn * kLanes + lane, Shared::kColumns - 1)
                                                  : turn * kLanes + lane;
  }
  static DCF_DEVICE bool owns(int lane, int turn) { return column(lane, turn) == turn * kLanes + lane; }

  template <class Load>
  DCF_DEVICE void fill(int lane, const Load& point_at) {
    DCF_UNROLL
    for (int i = 0; i < kRows * kTurns; ++i)
      values[i % kTurns][i / kTurns] = point_at(i / kTurns, column(lane, i % kTurns));
  }

  // A frame that reaches the padding loads the nearest whole one: load_padded then finds its samples in L1.
  DCF_DEVICE Columns(const LogMel& op, const Source& source, const Place& place, int lane)
      : is_loaded(source.has_whole_frames && op.sample_stride == 1 && place.start(op) >= 0 &&
                  place.start(op) + 2 * Shared::kPoints <= op.length_of(place.clip)) {
    const void* samples = place.nearest_samples(op, source);
    op.dtype == DType::int16 ? load(static_cast<const int16_t*>(samples), lane)
                             : load(static_cast<const float*>(samples), lane);
  }

  template <class T>
  DCF_DEVICE void load(const T* samples, int lane) {
    if (reinterpret_cast<uintptr_t>(samples) % (2 * sizeof(T)) == 0) {
      fill(lane, [&](int row, int column) {
        const auto pair = load_packet<2>(samples + 2 * column + 2 * row * Shared::kColumns);
        return Point{float(pair[0]), float(pair[1])};
      });
    } else {
      fill(lane, [&](int row, int column) {
        const T* pair = samples + 2 * column + 2 * row * Shared::kColumns;
        return Point{float(pair[0]), float(pair[1])};
      });
    }
  }

  template <int Unroll, class Sample>
  static DCF_DEVICE void stage(Point* matrix, int lane, const Sample& sample_at) {
#pragma unroll 1
    for (int column = lane; column < Shared::kColumns; column += kLanes) {
#pragma unroll Unroll
      for (int row = 0; row < kRows; ++row) {
        const int n = 2 * (row * Shared::kColumns + column);
        const Point point{sample_at(n), sample_at(n + 1)};
        store_packet(matrix + row * Shared::kRowPitch + column, Packet<Point, 1>{{point}});
      }
    }
  }

  // Goes through this lane's own places in `matrix`, since a loop that is not unrolled cannot fill registers.
  DCF_DEVICE void load_padded(const LogMel& op, const Source& source, const Place& place, Point* matrix,
                              int lane) {
    const auto stage_quickly = [&](const auto* waveform) {
      const auto* clip = waveform + place.clip * op.clip_stride;
      const int start = place.start(op);
      stage<4>(matrix, lane, [&](int n) { return source.once_padded(clip, op.sample_stride, start + n); });
    };
    if (!source.pads_once) {
      const int64_t length = op.length_of(place.clip);
      const bool is_own = place.frame < op.frames_in(length);
      const float unscaled = op.dtype == DType::int16 ? 1 / kInt16Scale : 1;  // the window has that factor
      stage<1>(matrix, lane, [&](int n) {
        return is_own ? unscaled * padded_sample(op, place.clip, place.start(op) + n, length) : 0.0f;
      });
    } else if (op.dtype == DType::int16) {
      stage_quickly(static_cast<const int16_t*>(op.waveform));
    } else {
      stage_quickly(static_cast<const float*>(op.waveform));
    }
    DCF_UNROLL
    for (int i = 0; i < kRows * kTurns; ++i) {
      const int row = i / kTurns, turn = i % kTurns;
      if (owns(lane, turn))
        values[turn][row] = load_packet<1>(matrix + row * Shared::kRowPitch + column(lane, turn))[0];
    }
  }

  DCF_DEVICE void transform(Shared& shared, int slot, int lane) {
    DCF_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!owns(lane, turn)) break;
      Point(&points)[kRows] = values[turn];
      DCF_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Point window = shared.window[turn].at(lane, row);
        points[row] = {points[row].re * window.re, points[row].im * window.im};
      }
      fft(points);
      Point* target = shared.matrix(slot) + column(lane, turn);
      DCF_UNROLL
      for (int first = 0; first < kRows; first += 2) {
        const Point twiddles[] = {shared.twiddles[turn].at(lane, first),
                                  shared.twiddles[turn].at(lane, first + 1)};
        DCF_UNROLL
        for (int row = first; row < first + 2 && row < kRows; ++row) {
          store_packet(target + row * Shared::kRowPitch,
                       Packet<Point, 1>{row == 0 ? points[0] : points[row] * twiddles[row - first]});
        }
      }
    }
  }
};

template <int N>
DCF_DEVICE void transform_row(const Point* source, Point (&row)[N]) {
  DCF_UNROLL
  for (int i = 0; i < N; i += 2) {
    const auto two = load_packet<2>(source + i);
    row[i] = two[0];
    if (i + 1 < N) row[i + 1] = two[1];
  }
  fft(row);
}

template <class Shared, int N>
DCF_DEVICE void store_spectrum(Shared& shared, int slot, int lane, const Point (&low_row)[N],
                               const Point (&high_row)[N]) {
  float* spectrum = shared.spectrum(slot);
  DCF_UNROLL
  for (int first = 0; first < N; first += 2) {
    const Point roots[] = {shared.roots.at(lane, first), shared.roots.at(lane, first + 1)};
    DCF_UNROLL
    for (int pair = first; pair < first + 2 && pair < N; ++pair) {
      Point low = low_row[pair], high = high_row[N - 1 - pair];
      if (lane == 0 && !Shared::is_middle_pair(pair)) high = low_row[(N - pair) % N];
      if (lane == 0 && Shared::is_middle_pair(pair)) low = high_row[pair];
      split_real(low, high, roots[pair - first]);
      // From one of two bases, so that the offsets are constants.
      const int base = Shared::is_middle_pair(pair) ? N / 2 : 0, step = Shared::kRows * (pair - base);
      (spectrum + Shared::bin(lane, base))[step] = norm(low);
      (spectrum - Shared::bin(lane, base))[Shared::kPoints - step] = norm(high);
    }
  }
  if (lane == 0 && Shared::kRows % 2 == 0) spectrum[Shared::kPoints / 2] = 4 * norm(low_row[N / 2]);
  if (lane > 0 && lane < 4) spectrum[Shared::kPoints + lane] = 0;  // bands may reach this far
}

// Null past the last frame.
DCF_DEVICE float* output_frame(const LogMel& op, const FeatureView& out, unsigned frame) {
  const unsigned frames = op.frames, clip = frame / frames;
  return clip < op.clips ? out.frame(clip, frame - clip * frames) : nullptr;
}

// Loads all it needs before the first product: this phase waits on shared memory more than on anything else.
template <int Packets>
DCF_DEVICE void add_products(const float* bins, const float* weights, float (&sums)[2]) {
  Packet<float, 4> powers[Packets], factors[Packets];
  DCF_UNROLL
  for (int i = 0; i < Packets; ++i) {
    powers[i] = load_packet<4>(bins + 4 * i);
    factors[i] = load_packet<4>(weights + 4 * i);
  }
  DCF_UNROLL
  for (int i = 0; i < 4 * Packets; ++i)
    sums[i % 2] = fmaf(powers[i / 4][i % 4], factors[i / 4][i % 4], sums[i % 2]);
}

template <class Shared>
DCF_DEVICE void store_bands(Shared& shared, const LogMel& op, const FeatureView& out, unsigned group) {
  constexpr int kTeams = kThreads / Shared::kFrames;
  const int slot = threadIdx.x % Shared::kFrames, team = threadIdx.x / Shared::kFrames,
            mels = op.filters.size;
  float* target = output_frame(op, out, group * Shared::kFrames + slot);
  if (!target || team >= min(kTeams, mels)) return;
  Band next = load_packet<1>(shared.bands() + team)[0];
#pragma unroll 1
  for (int mel = team, end = kTeams; mel < mels; end += kTeams) {
    const float *bins = shared.spectrum(slot) + next.first,
                *weights = shared.weights(op.filters) + next.offset;
    float* result = target + mel * int(out.value_stride);
    int count = next.count;
    mel = 2 * end - 1 - mel;  // bands widen with their number: going back and forth evens out the teams' work
    next = load_packet<1>(shared.bands() + min(mel, mels - 1))[0];
    float sums[2] = {};
#pragma unroll 1
    for (; count >= 16; count -= 16, bins += 16, weights += 16) add_products<4>(bins, weights, sums);
    if (count & 8) {
      count & 4 ? add_products<3>(bins, weights, sums) : add_products<2>(bins, weights, sums);
    } else if (count) {
      add_products<1>(bins, weights, sums);
    }
    *result = compressed(sums[0] + sums[1], op.log);
  }
}

template <class Shared>
DCF_DEVICE void store_bins(Shared& shared, const LogMel& op, const FeatureView& out, unsigned group) {
#pragma unroll 1
  for (int slot = threadIdx.x / kWarp; slot < Shared::kFrames; slot += kThreads / kWarp) {
    float* target = output_frame(op, out, group * Shared::kFrames + slot);
#pragma unroll 2
    for (int bin = threadIdx.x % kWarp; target && bin <= Shared::kPoints; bin += kWarp) {
      target[bin * out.value_stride] = compressed(shared.spectrum(slot)[bin], op.log);
    }
  }
}

template <class Shared>
__global__ __launch_bounds__(kThreads, Shared::kBlocksPerMultiprocessor) void logmel_kernel(
    const __grid_constant__ LogMel op, const __grid_constant__ FeatureView out, Source source,
    unsigned groups) {
  constexpr int kLanes = Shared::kLanes, kPerWarp = Shared::kPerWarp;
  Shared& shared = *shared_memory<Shared>();
  const int lane = threadIdx.x % kWarp % kLanes, in_warp = threadIdx.x % kWarp / kLanes;
  const int slot = threadIdx.x / kWarp * kPerWarp + min(in_warp, kPerWarp - 1);
  const bool has_frame = in_warp < kPerWarp;  // lanes left over only read
  const auto place_in = [&](unsigned group) { return Place(op, group * Shared::kFrames + slot); };

  Place next = place_in(blockIdx.x);
  next.prefetch<Shared>(op, source, lane);
  shared.fill_tables(op);
  for (unsigned group = blockIdx.x; group < groups; group += gridDim.x) {
    Columns<Shared> columns(op, source, next, lane);
    next = place_in(group + gridDim.x);
    next.prefetch<Shared>(op, source, lane);
    __syncthreads();  // the tables are filled, and the last group's spectra are used up

    if (has_frame && !columns.is_loaded)
      columns.load_padded(op, source, place_in(group), shared.matrix(slot), lane);
    if (has_frame) columns.transform(shared, slot, lane);
    __syncwarp();
    Point low_row[Shared::kColumns], high_row[Shared::kColumns];
    transform_row(shared.matrix(slot) + lane * Shared::kRowPitch, low_row);
    transform_row(shared.matrix(slot) + (lane ? Shared::kRows - lane : kLanes) * Shared::kRowPitch, high_row);
    __syncwarp();
    if (has_frame) store_spectrum(shared, slot, lane, low_row, high_row);
    if (op.power != 2) {
      __syncwarp();
#pragma unroll 1
      for (int bin = lane; has_frame && bin <= Shared::kPoints; bin += kLanes) {
        shared.spectrum(slot)[bin] = sqrtf(shared.spectrum(slot)[bin]);
      }
    }
    __syncthreads();
    op.filters.bands ? store_bands(shared, op, out, group) : store_bins(shared, op, out, group);
  }
}

template <class Shared>
bool try_layout(const LogMel& op, const FeatureView& out, const Queue& queue) {
  const size_t bytes = Shared::bytes(op.filters);
  if (op.n_fft != 2 * Shared::kPoints || bytes > size_t(shared_memory_limit(queue))) return false;
  const int groups = ceil_div(op.clips * op.frames, Shared::kFrames);
  const int blocks = std::min(groups, resident_blocks(logmel_kernel<Shared>, kThreads, bytes, queue));
  launch(logmel_kernel<Shared>, blocks, kThreads, bytes, queue, op, out, Source(op), unsigned(groups));
  return true;
}

template <class... Layouts>
bool try_layouts(const LogMel& op, const FeatureView& out, const Queue& queue) {
  return (try_layout<Layouts>(op, out, queue) || ...);
}

}  // namespace

bool try_logmel_in_registers(const LogMel& op, const FeatureView& out, const Queue& queue) {
  // A stream's pieces must round like the whole clip, so the choice does not depend on the waveform.
  const bool fits = op.clips * op.frames > 0 && op.clips * op.frames < kIndexLimit &&
                    op.width() * out.value_stride < kIndexLimit;
  if (!fits || (op.power != 1 && op.power != 2)) return false;
  return try_layouts<Layout<16, 8>, Layout<20, 10>, Layout<16, 16>, Layout<20, 20>, Layout<21, 21>,
                     Layout<32, 16>, Layout<20, 30>, Layout<32, 32>>(op, out, queue);
}

}  // namespace dcf
