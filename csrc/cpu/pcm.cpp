#include "cpu/pcm.h"

#include <algorithm>
#include <bit>

#include "cpu/vector_math.h"

namespace dcf {
namespace {

// Interleaved channels are taken apart a piece at a time, while it is in the L1 cache.
constexpr int64_t kPiece = 1024;

// The mean of `channels` channels. With constants for the three sizes the compiler makes it a vector loop.
template <class T>
DCF_INLINE void mean_of(const T* __restrict source, int64_t count, int64_t channels, int64_t channel_stride,
                        int64_t sample_stride, float* __restrict target) {
  constexpr double kFullScale = std::is_integral_v<T> ? uint64_t{1} << (8 * sizeof(T) - 1) : 1;
  const float scale = 1 / kFullScale / channels;
  for (int64_t i = 0; i < count; ++i) {
    float sum = source[i * sample_stride];
    for (int64_t channel = 1; channel < channels; ++channel) {
      sum += static_cast<float>(source[i * sample_stride + channel * channel_stride]);
    }
    target[i] = sum * scale;
  }
}

template <class T>
void write_row(const T* source, int64_t count, int64_t channels, const Pcm& pcm, float* target) {
  const int64_t step = pcm.sample_stride;
  const bool is_interleaved = pcm.channel_stride == 1 && step == channels;
  if (channels == 1 && step == 1) return mean_of(source, count, 1, 0, 1, target);
  if (channels == 1 && step == 2) return mean_of(source, count, 1, 0, 2, target);
  if (channels == 1 && step == 4) return mean_of(source, count, 1, 0, 4, target);
  if (channels == 1) return mean_of(source, count, 1, 0, step, target);
  if (channels == 2 && is_interleaved) return mean_of(source, count, 2, 1, 2, target);
  if (channels == 4 && is_interleaved) return mean_of(source, count, 4, 1, 4, target);
  mean_of(source, count, channels, pcm.channel_stride, step, target);
}

template <class T>
void convert(const Pcm& pcm, bool mix, float* rows, int64_t row_stride) {
  const T* source = static_cast<const T*>(pcm.data);
  if (mix || pcm.channels == 1) return write_row(source, pcm.samples, pcm.channels, pcm, rows);
  const int64_t piece = pcm.sample_stride == 1 ? pcm.samples : kPiece;
  for (int64_t first = 0; first < pcm.samples; first += piece) {
    for (int64_t channel = 0; channel < pcm.channels; ++channel) {
      write_row(source + channel * pcm.channel_stride + first * pcm.sample_stride,
                std::min(piece, pcm.samples - first), 1, pcm, rows + channel * row_stride + first);
    }
  }
}

// The 32-bit words that hold a packed sample's first and last byte.
constexpr int first_word(int lane) { return 3 * lane / 4; }
constexpr int last_word(int lane) { return (3 * lane + 2) / 4; }

}  // namespace

void pcm_to_floats(const Pcm& pcm, bool mix, float* rows, int64_t row_stride) {
  if (pcm.dtype == DType::int16) return convert<int16_t>(pcm, mix, rows, row_stride);
  if (pcm.dtype == DType::int32) return convert<int32_t>(pcm, mix, rows, row_stride);
  if (pcm.dtype == DType::float32) return convert<float>(pcm, mix, rows, row_stride);
  convert<double>(pcm, mix, rows, row_stride);
}

void unpack_24_bit(const uint8_t* bytes, int64_t count, int32_t* samples) {
  int64_t i = 0;
  // The baseline instruction set cannot shift each lane by its own amount.
  if constexpr (kLanes > 4 && std::endian::native == std::endian::little) {
    using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
    Words skipped{};
    for (int lane = 0; lane < kLanes; ++lane) skipped[lane] = 3 * lane % 4 * 8;
    for (; 3 * i + static_cast<int64_t>(sizeof(Vec)) <= 3 * count; i += kLanes) {
      Vec words;
      std::memcpy(&words, bytes + 3 * i, sizeof words);
      const Words first = reinterpret_cast<Words>(shuffled<first_word>(words, words));
      const Words last = reinterpret_cast<Words>(shuffled<last_word>(words, words));
      const Words unpacked = (first >> skipped | last << 1 << (31 - skipped)) << 8;
      std::memcpy(samples + i, &unpacked, sizeof unpacked);
    }
  }
  for (; i < count; ++i) {
    samples[i] = bytes[3 * i] << 8 | bytes[3 * i + 1] << 16 | uint32_t{bytes[3 * i + 2]} << 24;
  }
}

}  // namespace dcf
