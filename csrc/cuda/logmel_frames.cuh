// What the general log-mel kernels share: a Stockham FFT of any size, one frame for each row of a block.
#pragma once

#include <algorithm>

#include "common/logmel.h"
#include "cuda/device.cuh"

namespace dcf {

constexpr int kFrameThreads = 256;

// A frame's complex values, with a gap after every 16 so that strided stores spread over the banks.
struct FrameBuffer {
  Complex<float>* data;

  static DCF_INLINE int place(int index) { return index + (index >> 4); }
  DCF_DEVICE Complex<float> get(int index) const {
    const auto pair = load_packet<2>(&data[place(index)].re);
    return {pair[0], pair[1]};
  }
  DCF_DEVICE void set(int index, Complex<float> value) const {
    store_packet(&data[place(index)].re, Packet<float, 2>{value.re, value.im});
  }
  DCF_DEVICE float* floats() const { return &data->re; }
};

struct FrameLayout {
  int size;           // of the complex transform: half of an even n_fft
  int buffer_floats;  // a frame has two buffers
  int frame_floats;   // those, and what else the kernel asked for
  float* overflow;    // the frames' memory, where shared memory is too small for one
};

// One row of the block, and the frame that it is working on. Every row takes part in every barrier.
struct FrameRow {
  FrameBuffer current, spare;
  float* extra;
  int64_t index, clip, frame, length;
  bool exists;  // in the output
  bool is_own;  // within its clip's own length

  template <class Body>
  DCF_DEVICE void share(int count, const Body& body) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
  }

  DCF_DEVICE void swap_buffers() {
    const FrameBuffer written = spare;
    spare = current;
    current = written;
  }
};

template <bool Overflow, class Body>
DCF_DEVICE void for_each_frame(const LogMel& op, const FrameLayout& layout, const Body& body) {
  float* memory = Overflow ? layout.overflow + int64_t{blockIdx.x} * blockDim.y * layout.frame_floats
                           : shared_memory<float>();
  memory += threadIdx.y * layout.frame_floats;
  const int64_t frames = op.clips * op.frames;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < frames;
       first += int64_t{gridDim.x} * blockDim.y) {
    FrameRow row{{reinterpret_cast<Complex<float>*>(memory)},
                 {reinterpret_cast<Complex<float>*>(memory + layout.buffer_floats)},
                 memory + 2 * layout.buffer_floats,
                 first + threadIdx.y};
    row.exists = row.index < frames;
    row.clip = row.exists ? row.index / op.frames : 0;
    row.frame = row.index - row.clip * op.frames;
    row.length = op.length_of(row.clip);
    row.is_own = row.exists && row.frame < op.frames_in(row.length);
    body(row);
    __syncthreads();
  }
}

DCF_DEVICE Complex<float> twiddle(const LogMel& op, int index) {
  const float2 root = __ldg(reinterpret_cast<const float2*>(op.twiddles) + index);
  return {root.x, root.y};
}

// Joins transforms of length `done`, Radix at a time.
template <int Radix>
DCF_DEVICE int stockham_pass(const LogMel& op, const FrameRow& row, int size, int done) {
  const int butterflies = size / Radix, step = op.n_fft / (done * Radix);
  row.share(butterflies, [&](int j) {
    const int k = j % done;
    Complex<float> x[Radix];
    DCF_UNROLL
    for (int r = 0; r < Radix; ++r) {
      x[r] = row.current.get(j + r * butterflies);
      if (r > 0 && done > 1) x[r] = x[r] * twiddle(op, r * k * step);
    }
    fft(x);
    DCF_UNROLL
    for (int r = 0; r < Radix; ++r) row.spare.set((j - k) * Radix + k + r * done, x[r]);
  });
  return Radix;
}

// The same for the smallest prime factor that is left, as a plain sum for each output.
DCF_DEVICE int prime_pass(const LogMel& op, const FrameRow& row, int size, int done) {
  const int left = size / done;
  int radix = 11;
  while (left % radix != 0) radix = radix * radix > left ? left : radix + 2;
  const int butterflies = size / radix, span = done * radix;
  row.share(size, [&](int output) {
    const int j = output / span * done + output % done, step = output % span * (op.n_fft / span);
    Complex<float> sum{};
    // Short partial sums keep the rounding error of a large prime near an FFT's.
    for (int r = 0, angle = 0; r < radix;) {
      Complex<float> part{};
      for (const int end = min(r + 64, radix); r < end; ++r) {
        part = part + row.current.get(j + r * butterflies) * twiddle(op, angle);
        angle += angle + step < op.n_fft ? step : step - op.n_fft;
      }
      sum = sum + part;
    }
    row.spare.set(output, sum);
  });
  return radix;
}

// Transforms row.current, with a barrier before and after.
DCF_DEVICE void transform(const LogMel& op, FrameRow& row, int size) {
  __syncthreads();
  for (int done = 1; done < size;) {
    const int left = size / done;
    done *= left % 8 == 0   ? stockham_pass<8>(op, row, size, done)
            : left % 4 == 0 ? stockham_pass<4>(op, row, size, done)
            : left % 2 == 0 ? stockham_pass<2>(op, row, size, done)
            : left % 3 == 0 ? stockham_pass<3>(op, row, size, done)
            : left % 5 == 0 ? stockham_pass<5>(op, row, size, done)
            : left % 7 == 0 ? stockham_pass<7>(op, row, size, done)
                            : prime_pass(op, row, size, done);
    row.swap_buffers();
    __syncthreads();
  }
}

// Calls emit(k, bin) for each bin of the row's frame. It may write bin k of row.current, and any of
// row.spare.
template <class Emit>
DCF_DEVICE void for_each_bin(const LogMel& op, FrameRow& row, int size, const Emit& emit) {
  const bool is_even = size != op.n_fft;
  const auto load_frame = [&](const auto& sample) {
    // The half makes up for split_real, which doubles.
    row.share(size, [&](int m) {
      const auto windowed = [&](int n) { return sample(n) * __ldg(op.window + n); };
      row.current.set(m, is_even ? Complex<float>{windowed(2 * m) / 2, windowed(2 * m + 1) / 2}
                                 : Complex<float>{windowed(m), 0});
    });
  };
  const int64_t begin = op.start + row.frame * op.hop;
  if (row.is_own && op.dtype == DType::float32 && begin >= 0 && begin + op.n_fft <= row.length) {
    const float* samples =
        static_cast<const float*>(op.waveform) + row.clip * op.clip_stride + begin * op.sample_stride;
    load_frame([&](int n) { return __ldg(samples + n * op.sample_stride); });
  } else {
    load_frame([&](int n) { return row.is_own ? padded_sample(op, row.clip, begin + n, row.length) : 0.0f; });
  }
  transform(op, row, size);
  if (!is_even) return row.share(op.bins(), [&](int k) { emit(k, row.current.get(k)); });
  row.share(size / 2 + 1, [&](int k) {
    Complex<float> low = row.current.get(k), high = row.current.get(k == 0 ? 0 : size - k);
    split_real(low, high, twiddle(op, k));
    emit(k, low);
    if (2 * k != size) emit(size - k, high);
  });
}

// Zeros the places after `count` values that a band's zero weights may reach.
DCF_DEVICE void close_for_filters(float* values, int count) {
  if (threadIdx.x < 3) values[count + threadIdx.x] = 0;
}

DCF_DEVICE float filtered(const FilterBank& bank, int index, const float* values) {
  const Band band = bank.bands[index];
  float sums[4] = {};
  for (int i = 0; i < band.count; i += 4) {
    const auto weights = load_packet<4>(bank.weights + band.offset + i),
               inputs = load_packet<4>(values + band.first + i);
    DCF_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += weights[j] * inputs[j];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Launches whichever of a kernel's two forms fits, as kernel(op, layout, arguments...).
template <class Kernel, class... Arguments>
void launch_frames(Kernel in_shared, Kernel in_overflow, const LogMel& op, int extra_floats,
                   const Queue& queue, const Arguments&... arguments) {
  const int size = op.n_fft % 2 ? op.n_fft : op.n_fft / 2;
  const int buffer_floats = round_up(2 * FrameBuffer::place(size + 1) + 4, 4);
  FrameLayout layout{size, buffer_floats, 2 * buffer_floats + round_up(extra_floats, 4), nullptr};
  const size_t frame_bytes = layout.frame_floats * sizeof(float), limit = shared_memory_limit(queue);
  // About one radix-8 butterfly for each thread.
  dim3 block(kWarp);
  while (block.x < kFrameThreads && static_cast<int>(block.x) * 8 < size) block.x *= 2;
  block.y = std::clamp<size_t>(limit / frame_bytes, 1, kFrameThreads / block.x);
  const bool fits = frame_bytes <= limit;
  const Kernel kernel = fits ? in_shared : in_overflow;
  const size_t shared_bytes = fits ? block.y * frame_bytes : 0;
  const int64_t blocks = std::min<int64_t>(ceil_div(op.clips * op.frames, block.y),
                                           fits ? INT32_MAX : 2 * multiprocessor_count(queue));
  if (!fits) layout.overflow = queue.scratch<float>(blocks * layout.frame_floats);
  launch(kernel, blocks, block, shared_bytes, queue, op, layout, arguments...);
}

}  // namespace dcf
