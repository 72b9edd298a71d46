// Log-mel with the FFT in registers, half a warp or less per frame.
//
// A frame's n_fft / 2 complex points are a matrix of 2 Lanes rows. Lanes transform its columns, swap them for
// rows through shared memory, and transform those. Lane l takes rows l and 2 Lanes - l, which hold bins k and
// M - k: the step from the complex to the real transform needs no second exchange. Then the block's threads
// regroup, one per frame and mel band.
#include "cuda/logmel_registers.h"

#include "cuda/device.cuh"

namespace dcf {
namespace {

using Point = Complex<float>;
constexpr int kThreads = 128;

// A padded clip, where the padding is no longer than the clip: each side is then one straight run of indices.
struct PaddedClip {
  int length, before, after, direction;

  explicit PaddedClip(const LogMel& op)
      : length(op.samples),
        before(padded_index(-1, length, op.pad_mode)),
        after(padded_index(length, length, op.pad_mode)),
        direction(padded_index(length + 1, length, op.pad_mode) - after) {}

  // Negative for a zero.
  DCF_DEVICE int index(int position) const {
    const int left = before + direction * (position + 1), right = after + direction * (position - length);
    const int outside = position < 0 ? left : right;
    return unsigned(position) < unsigned(length) ? position : outside;
  }
};

template <int Lanes, int Columns>
struct Layout {
  static constexpr int kRows = 2 * Lanes, kPoints = kRows * Columns, kTurns = Columns / Lanes;
  static constexpr int kPerWarp = kWarp / Lanes, kFrames = kThreads / kWarp * kPerWarp;
  // An odd number of 16-byte packets, so that lanes read their rows from different banks.
  static constexpr int kRowPitch = Columns | 2;
  static constexpr int kFrameFloats = round_up(2 * kRows * kRowPitch, 32) + 32;
  static constexpr int kBlocksPerMultiprocessor = kPoints / Lanes > 40 ? 2 : 4;
  static_assert(Columns % Lanes == 0 && Columns % 2 == 0);

  // Tables hold two values per lane and load: [value / 2][lane][value % 2].
  alignas(16) Point window[kPoints];
  alignas(16) Point twiddles[kPoints];
  alignas(16) Point roots[kPoints / 2];
  alignas(128) float frames[kFrames][kFrameFloats];

  // The filter bank follows.
  static size_t bytes(const FilterBank& bank) {
    return sizeof(Layout) + bank.size * sizeof(Band) + bank.weight_count * sizeof(float);
  }
  DCF_DEVICE Band* bands() { return reinterpret_cast<Band*>(this + 1); }
  DCF_DEVICE float* weights(const FilterBank& bank) { return reinterpret_cast<float*>(bands() + bank.size); }

  // Both are staggered, to spread a warp's frames over the banks.
  DCF_DEVICE Point* matrix(int slot) {
    return reinterpret_cast<Point*>(frames[slot] + slot % kPerWarp * round_up(2 * Lanes, 4) % 32);
  }
  DCF_DEVICE float* spectrum(int slot) {
    return frames[slot] + (slot % kPerWarp * round_up(Lanes, 4) + slot / kPerWarp * 4) % 32;
  }

  // The lower bin of a lane's pair-th pair. Lane 0's rows, 0 and Lanes, each pair up with themselves.
  static DCF_DEVICE int bin(int lane, int pair) {
    return (lane == 0 && 2 * pair >= Columns ? Lanes : lane) + kRows * pair;
  }

  DCF_DEVICE void fill_tables(const LogMel& op) {
    // Halved, because split_real doubles.
    const float gain = op.dtype == DType::int16 ? 0.5f * kInt16Scale : 0.5f;
#pragma unroll 4
    for (int i = threadIdx.x; i < kPoints; i += kThreads) {
      const int lane = i / 2 % Lanes, value = i / kRows * 2 + i % 2;
      const int column = lane + value / kRows * Lanes, row = value % kRows, point = row * Columns + column;
      window[i] = {gain * __ldg(op.window + 2 * point), gain * __ldg(op.window + 2 * point + 1)};
      twiddles[i] = twiddle(op, 2 * row * column);
      if (i < kPoints / 2) roots[i] = twiddle(op, bin(lane, value));
    }
    for (int i = threadIdx.x; i < op.filters.size; i += kThreads) bands()[i] = op.filters.bands[i];
#pragma unroll 2
    for (int i = 4 * threadIdx.x; i < op.filters.weight_count; i += 4 * kThreads) {
      store_packet(weights(op.filters) + i, load_packet<4>(op.filters.weights + i));
    }
  }

  static DCF_DEVICE Point twiddle(const LogMel& op, int k) {
    return {__ldg(&op.twiddles[k].re), __ldg(&op.twiddles[k].im)};
  }
  static DCF_DEVICE Packet<Point, 2> two_of(const Point* table, int lane, int value) {
    return load_packet<2>(table + value * Lanes + 2 * lane);
  }
};

// One lane's share of a frame.
template <int Lanes, int Columns>
struct Frame {
  using Shared = Layout<Lanes, Columns>;
  static constexpr int kRows = Shared::kRows, kPoints = Shared::kPoints, kTurns = Shared::kTurns;
  Point columns[kTurns][kRows];

  unsigned clip;
  int start;

  DCF_DEVICE Frame(const LogMel& op, unsigned index)
      : clip(index / unsigned(op.frames)), start(op.start + (index - clip * unsigned(op.frames)) * op.hop) {}

  // Starts loading a frame that lies inside its clip as aligned pairs. False for any other frame.
  template <class T>
  DCF_DEVICE bool load_pairs(const LogMel& op, int lane) {
    const T* samples = static_cast<const T*>(op.waveform) + clip * op.clip_stride + start;
    const bool is_plain = start >= 0 && start + 2 * kPoints <= op.samples && op.sample_stride == 1 &&
                          reinterpret_cast<uintptr_t>(samples) % (2 * sizeof(T)) == 0;
    // Other frames load anything: registers left unset on one path stay reserved for the whole loop.
    if (!is_plain) samples = reinterpret_cast<const T*>(op.window);
    DCF_UNROLL
    for (int i = 0; i < kRows * kTurns; ++i) {
      const auto pair = load_packet<2>(samples + 2 * (Lanes * i + lane));
      columns[i % kTurns][i / kTurns] = {float(pair[0]), float(pair[1])};
    }
    return is_plain;
  }

  // Goes through this lane's own places in `matrix`, since a loop that is not unrolled cannot fill registers.
  template <class T>
  DCF_DEVICE void load_padded(const LogMel& op, const PaddedClip& padded, Point* matrix, int lane) {
    const T* samples = static_cast<const T*>(op.waveform) + clip * op.clip_stride;
    const auto place = [&](int i) {
      return matrix + i / kTurns * Shared::kRowPitch + i % kTurns * Lanes + lane;
    };
    const auto sample = [&](int position) {
      const int index = padded.index(position);
      const float value = __ldg(samples + unsigned(max(index, 0) * int(op.sample_stride)));  // no branch
      return index < 0 ? 0.0f : value;
    };
#pragma unroll 8
    for (int i = 0; i < kRows * kTurns; ++i) {
      const int position = start + 2 * (Lanes * i + lane);
      store_packet(place(i), Packet<Point, 1>{sample(position), sample(position + 1)});
    }
    DCF_UNROLL
    for (int i = 0; i < kRows * kTurns; ++i) columns[i % kTurns][i / kTurns] = load_packet<1>(place(i))[0];
  }

  DCF_DEVICE void transform_columns(Shared& shared, int slot, int lane) {
    DCF_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      Point(&column)[kRows] = columns[turn];
      DCF_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Point window = Shared::two_of(shared.window, lane, turn * kRows + row / 2 * 2)[row % 2];
        column[row] = {column[row].re * window.re, column[row].im * window.im};
      }
      fft(column);
      DCF_UNROLL
      for (int row = 0; row < kRows; row += 2) {
        const auto twiddles = Shared::two_of(shared.twiddles, lane, turn * kRows + row);
        Point* target = shared.matrix(slot) + row * Shared::kRowPitch + turn * Lanes + lane;
        store_packet(target, Packet<Point, 1>{row == 0 ? column[0] : column[row] * twiddles[0]});
        store_packet(target + Shared::kRowPitch, Packet<Point, 1>{column[row + 1] * twiddles[1]});
      }
    }
  }
};

template <int Columns>
DCF_DEVICE void transform_row(const Point* source, Point (&row)[Columns]) {
  DCF_UNROLL
  for (int i = 0; i < Columns; i += 2) {
    const auto two = load_packet<2>(source + i);
    row[i] = two[0];
    row[i + 1] = two[1];
  }
  fft(row);
}

template <int Lanes, int Columns>
DCF_DEVICE void store_spectrum(Layout<Lanes, Columns>& shared, int slot, int lane,
                               const Point (&low_row)[Columns], const Point (&high_row)[Columns]) {
  using Shared = Layout<Lanes, Columns>;
  float* spectrum = shared.spectrum(slot);
  DCF_UNROLL
  for (int first = 0; first < Columns; first += 2) {
    const auto roots = Shared::two_of(shared.roots, lane, first);
    DCF_UNROLL
    for (int pair = first; pair < first + 2; ++pair) {
      Point low = low_row[pair], high = high_row[Columns - 1 - pair];
      if (lane == 0 && 2 * pair < Columns) high = low_row[(Columns - pair) % Columns];
      if (lane == 0 && 2 * pair >= Columns) low = high_row[pair];
      split_real(low, high, roots[pair - first]);
      const int half = 2 * pair < Columns ? 0 : Columns / 2, step = Shared::kRows * (pair - half);
      (spectrum + Shared::bin(lane, half))[step] = norm(low);
      (spectrum - Shared::bin(lane, half))[Shared::kPoints - step] = norm(high);
    }
  }
  if (lane == 0) spectrum[Shared::kPoints / 2] = 4 * norm(low_row[Columns / 2]);
  if (lane > 0 && lane < 4) spectrum[Shared::kPoints + lane] = 0;  // bands may reach this far
}

template <class Shared>
DCF_DEVICE void store_bands(Shared& shared, const LogMel& op, const FeatureView& out, unsigned group) {
  constexpr int kTeams = kThreads / Shared::kFrames;
  const int slot = threadIdx.x % Shared::kFrames, team = threadIdx.x / Shared::kFrames;
  const unsigned frames = op.frames, frame = group * Shared::kFrames + slot, clip = frame / frames;
  if (clip >= op.clips || team >= kTeams) return;
  float* target = out.frame(clip, frame - clip * frames);
  for (int mel = team; mel < op.filters.size; mel += kTeams) {
    const Band band = load_packet<1>(shared.bands() + mel)[0];
    const float *bins = shared.spectrum(slot) + band.first,
                *weights = shared.weights(op.filters) + band.offset;
    float even = 0, odd = 0;
#pragma unroll 2
    for (int i = 0; i < band.count; i += 4) {
      const auto power = load_packet<4>(bins + i), weight = load_packet<4>(weights + i);
      even = fmaf(power[0], weight[0], fmaf(power[2], weight[2], even));
      odd = fmaf(power[1], weight[1], fmaf(power[3], weight[3], odd));
    }
    target[mel * out.value_stride] = compressed(even + odd, op.log);
  }
}

template <class T, int Lanes, int Columns>
__global__ __launch_bounds__(kThreads, Layout<Lanes, Columns>::kBlocksPerMultiprocessor) void logmel_kernel(
    const __grid_constant__ LogMel op, const __grid_constant__ FeatureView out, PaddedClip padded,
    unsigned groups) {
  using Shared = Layout<Lanes, Columns>;
  Shared& shared = *shared_memory<Shared>();
  const int lane = threadIdx.x % kWarp % Lanes, in_warp = threadIdx.x % kWarp / Lanes;
  const int slot = threadIdx.x / kWarp * Shared::kPerWarp + min(in_warp, Shared::kPerWarp - 1);
  const bool has_frame = in_warp < Shared::kPerWarp;  // lanes left over only read
  const unsigned last_frame = op.clips * op.frames - 1;

  shared.fill_tables(op);
  unsigned group = blockIdx.x;
  for (; group < groups; group += gridDim.x) {
    // While these loads are in flight, the block finishes its previous group.
    Frame<Lanes, Columns> frame(op, min(group * Shared::kFrames + slot, last_frame));
    const bool loaded = frame.template load_pairs<T>(op, lane);
    if (group != blockIdx.x) store_bands(shared, op, out, group - gridDim.x);
    __syncthreads();

    if (has_frame && !loaded) frame.template load_padded<T>(op, padded, shared.matrix(slot), lane);
    if (has_frame) frame.transform_columns(shared, slot, lane);
    __syncwarp();
    Point low_row[Columns], high_row[Columns];
    transform_row(shared.matrix(slot) + lane * Shared::kRowPitch, low_row);
    transform_row(shared.matrix(slot) + (lane ? 2 * Lanes - lane : Lanes) * Shared::kRowPitch, high_row);
    __syncwarp();
    if (has_frame) store_spectrum(shared, slot, lane, low_row, high_row);
    if (op.power != 2) {
      __syncwarp();
      for (int bin = lane; has_frame && bin <= Shared::kPoints; bin += Lanes) {
        shared.spectrum(slot)[bin] = sqrtf(shared.spectrum(slot)[bin]);
      }
    }
    __syncthreads();
  }
  store_bands(shared, op, out, group - gridDim.x);
}

template <int Lanes, int Columns>
bool try_size(const LogMel& op, const FeatureView& out, const Queue& queue) {
  using Shared = Layout<Lanes, Columns>;
  const size_t bytes = Shared::bytes(op.filters);
  if (op.n_fft != 2 * Shared::kPoints || bytes > size_t(shared_memory_limit(queue))) return false;
  const auto kernel = op.dtype == DType::int16 ? logmel_kernel<int16_t, Lanes, Columns>
                                               : logmel_kernel<float, Lanes, Columns>;
  const int groups = ceil_div(op.clips * op.frames, Shared::kFrames);
  launch(kernel, std::min(groups, resident_blocks(kernel, kThreads, bytes, queue)), kThreads, bytes, queue,
         op, out, PaddedClip(op), unsigned(groups));
  return true;
}

}  // namespace

bool try_logmel_in_registers(const LogMel& op, const FeatureView& out, const Queue& queue) {
  // Within a clip, and among frames, indices are 32-bit; clips' own offsets are 64-bit.
  constexpr int64_t kLimit = int64_t{1} << 30;
  const int64_t end = op.start + (op.frames - 1) * op.hop + op.n_fft;
  const bool fits = op.clips * op.frames > 0 && op.clips * op.frames < kLimit && op.sample_stride > 0 &&
                    op.samples * op.sample_stride < kLimit;
  const bool pads_once = !op.lengths && op.samples > 2 && op.start > -op.samples && end < 2 * op.samples;
  if (!fits || !pads_once || !op.filters.bands || (op.power != 1 && op.power != 2) ||
      op.dtype == DType::float64) {
    return false;
  }
  return try_size<16, 16>(op, out, queue) || try_size<16, 32>(op, out, queue) ||
         try_size<8, 16>(op, out, queue) || try_size<10, 10>(op, out, queue) ||
         try_size<8, 8>(op, out, queue) || try_size<10, 30>(op, out, queue);
}

}  // namespace dcf
