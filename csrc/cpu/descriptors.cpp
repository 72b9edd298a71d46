// One frame in each vector lane, so that sums over bins need no shuffles and run in NumPy's order.
#include "cpu/descriptors.h"

#include <atomic>

#include "cpu/pack.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace dcf {
namespace {

// Waking a thread costs about as much as this many values do.
constexpr int64_t kValuesPerThread = 1 << 17;

template <class T>
using Lanes = typename Pack<T>::Values;

// Fills a vector for each bin from `count` frames. The other lanes repeat a frame or are zero.
template <class T>
void load_frames(const Spectra<T>& spectra, const T* first, int count, Lanes<T>* bins) {
  constexpr int kSize = Pack<T>::kSize;
  if (spectra.frame_stride == 1) {
    for (int64_t k = 0; k < spectra.bins; ++k) bins[k] = Pack<T>::load(first + k * spectra.bin_stride, count);
    return;
  }
  const T* frames[kSize];
  for (int lane = 0; lane < kSize; ++lane)
    frames[lane] = first + std::min(lane, count - 1) * spectra.frame_stride;
  int64_t k = 0;
  if constexpr (std::is_same_v<T, float>) {
    for (; spectra.bin_stride == 1 && k + kLanes <= spectra.bins; k += kLanes) {
      Vec block[kLanes];
      DCF_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) block[lane] = load(frames[lane] + k);
      transpose(block);
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) bins[k + i] = block[i];
    }
  }
  for (; k < spectra.bins; ++k) {
    Lanes<T> bin;
    DCF_UNROLL
    for (int lane = 0; lane < kSize; ++lane) bin[lane] = frames[lane][k * spectra.bin_stride];
    bins[k] = bin;
  }
}

// The sum of term(k) over the bins, in blocks: that keeps digits, and the blocks' additions overlap.
template <class Term>
DCF_INLINE auto sum_of(int64_t count, const Term& term) {
  constexpr int kBlock = 16;
  decltype(term(0)) total{};
  int64_t k = 0;
  for (; k + kBlock <= count; k += kBlock) {
    auto block = term(k);
    DCF_UNROLL
    for (int i = 1; i < kBlock; ++i) block += term(k + i);
    total += block;
  }
  for (; k < count; ++k) total += term(k);
  return total;
}

// Calls describe(bins, values) on each group of frames. `values` has room for `width` plus `spare` vectors.
template <class T, class Describe>
bool describe_frames(const Spectra<T>& spectra, int64_t width, int64_t spare, T* out,
                     const Describe& describe) {
  using P = Pack<T>;
  const int64_t groups = ceil_div(spectra.frames, P::kSize), room = spectra.bins + width + spare;
  const int parts = part_count(spectra.clips * groups, kValuesPerThread / P::kSize / spectra.bins);
  // Kept from call to call, since fresh pages cost more than a short clip does.
  thread_local std::vector<Vec> memory;
  if (std::ssize(memory) < parts * room) memory = std::vector<Vec>(parts * room);
  auto* const shared = reinterpret_cast<Lanes<T>*>(memory.data());
  std::atomic<bool> valid = true;
  parallel_for(spectra.clips * groups, parts, [&](int part, int64_t begin, int64_t end) {
    Lanes<T>*bins = shared + part * room, *values = bins + spectra.bins;
    for (int64_t group = begin; group < end; ++group) {
      const int64_t clip = group / groups, frame = group % groups * P::kSize;
      const int count = std::min<int64_t>(P::kSize, spectra.frames - frame);
      load_frames(spectra, spectra.data + clip * spectra.clip_stride + frame * spectra.frame_stride, count,
                  bins);
      // Zero only for a finite number of at least zero.
      const auto fault = sum_of(spectra.bins, [&](int64_t k) { return P::max(bins[k], -bins[k]) - bins[k]; });
      if (P::sum(fault) != 0) valid = false;
      describe(bins, values);
      for (int64_t i = 0; i < width; ++i)
        P::store(out + (clip * width + i) * spectra.frames + frame, values[i], count);
    }
  });
  return valid;
}

// The mean of the `count` lowest of sign * bins, times `sign`. `kept` stays sorted.
template <class T>
DCF_INLINE Lanes<T> extreme_mean(const Lanes<T>* bins, const ContrastBand& band, T sign, Lanes<T>* kept) {
  using P = Pack<T>;
  std::fill_n(kept, band.count, P::all(std::numeric_limits<T>::infinity()));
  constexpr int kAtOnce = 4;
  for (int64_t k = band.begin; k < band.end; k += kAtOnce) {
    Lanes<T> carried[kAtOnce];
    DCF_UNROLL
    for (int j = 0; j < kAtOnce; ++j)
      carried[j] = k + j < band.end ? bins[k + j] * sign : P::all(std::numeric_limits<T>::infinity());
    for (int64_t i = 0; i < band.count; ++i) {
      Lanes<T> held = kept[i];
      DCF_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const Lanes<T> lower = P::min(held, carried[j]);
        carried[j] = P::max(held, carried[j]);
        held = lower;
      }
      kept[i] = held;
    }
  }
  return sum_of(band.count, [&](int64_t i) { return kept[i]; }) / (sign * band.count);
}

// Fills `out` with measure(first sample, count) of the part of each frame that lies within its clip.
template <class T, class Measure>
void measure_frames(const Framing& framing, const T* samples, T* out, const Measure& measure) {
  const int64_t frames = framing.clips * framing.frames;
  parallel_for(frames, part_count(frames, 8 * kValuesPerThread / framing.length),
               [&](int, int64_t begin, int64_t end) {
                 for (int64_t frame = begin; frame < end; ++frame) {
                   const int64_t start = framing.start + frame % framing.frames * framing.hop;
                   const int64_t first = std::clamp<int64_t>(start, 0, framing.samples);
                   const int64_t last = std::clamp<int64_t>(start + framing.length, 0, framing.samples);
                   out[frame] =
                       measure(samples + frame / framing.frames * framing.samples + first, last - first);
                 }
               });
}

}  // namespace

template <class T>
bool spectral_moments(const Spectra<T>& spectra, T* out) {
  std::vector<T> numbers(spectra.bins);
  for (int64_t k = 0; k < spectra.bins; ++k) numbers[k] = k;
  return describe_frames(spectra, 3, 0, out, [&](const Lanes<T>* bins, Lanes<T>* values) {
    const auto total = sum_of(spectra.bins, [&](int64_t k) { return bins[k]; });
    const auto divisor = total < std::numeric_limits<T>::min() ? Pack<T>::all(1) : total;
    const auto mean = sum_of(spectra.bins, [&](int64_t k) { return bins[k] * numbers[k]; }) / divisor;
    const auto spread =
        sum_of(spectra.bins, [&](int64_t k) { return bins[k] * (mean - numbers[k]) * (mean - numbers[k]); });
    values[0] = total, values[1] = mean, values[2] = spread / divisor;
  });
}

template <class T>
bool spectral_rolloff(const Spectra<T>& spectra, double share, T* out) {
  return describe_frames(spectra, 1, 0, out, [&](Lanes<T>* bins, Lanes<T>* values) {
    Lanes<T> running{};
    for (int64_t k = 0; k < spectra.bins; ++k) bins[k] = running += bins[k];
    const Lanes<T> threshold = running * static_cast<T>(share);
    values[0] =
        sum_of(spectra.bins, [&](int64_t k) { return bins[k] < threshold ? Pack<T>::all(1) : Lanes<T>{}; });
  });
}

template <class T>
bool spectral_flatness(const Spectra<T>& spectra, double floor, double power, T* out) {
  using P = Pack<T>;
  return describe_frames(spectra, 1, 0, out, [&](Lanes<T>* bins, Lanes<T>* values) {
    for (int64_t k = 0; k < spectra.bins; ++k) {
      Lanes<T> level = bins[k];
      if (power == 2) {
        level *= level;
      } else if (power != 1) {
        level = level > 0 ? P::exp(P::log(level) * static_cast<T>(power)) : level;
      }
      bins[k] = P::max(level, P::all(floor));
    }
    const T count = spectra.bins;
    const auto mean = sum_of(spectra.bins, [&](int64_t k) { return bins[k]; }) / count;
    const auto log_mean = P::log(mean);
    const auto log_ratio =
        sum_of(spectra.bins, [&](int64_t k) { return P::log(bins[k]) - log_mean; }) / count;
    values[0] = P::exp(log_ratio) + mean * 0;  // NaN if the powers overflow
  });
}

template <class T>
bool spectral_extremes(const Spectra<T>& spectra, const std::vector<ContrastBand>& bands, T* out) {
  const int64_t width = 2 * bands.size();
  return describe_frames(spectra, width, spectra.bins, out, [&](const Lanes<T>* bins, Lanes<T>* values) {
    for (int64_t i = 0; i < width; ++i)
      values[i] = extreme_mean<T>(bins, bands[i / 2], i % 2 ? -1 : 1, values + width);
  });
}

template <class T>
int64_t spectral_peaks(const Spectra<T>& spectra, int64_t begin, int64_t end, double share, double hz_per_bin,
                       T* hz, T* heights) {
  using P = Pack<T>;
  std::vector<int32_t> is_peak(end), places(end);
  int64_t found = 0;
  for (int64_t frame = 0; frame < spectra.clips * spectra.frames; ++frame) {
    const T* bins = spectra.data + frame / spectra.frames * spectra.clip_stride +
                    frame % spectra.frames * spectra.frame_stride;
    Lanes<T> highest{};
    for (int64_t k = 0; k < spectra.bins; k += P::kSize)
      highest = P::max(highest, P::load(bins + k, spectra.bins - k));
    const T threshold = P::largest(highest) * static_cast<T>(share);
    // No branch depends on a bin, as peaks come at random.
    for (int64_t k = begin; k < end; ++k)
      is_peak[k] = (bins[k] > threshold) & (bins[k] > bins[k - 1]) & (bins[k] >= bins[k + 1]);
    int count = 0;
    for (int64_t k = begin; k < end; ++k) places[count] = k, count += is_peak[k];
    for (int i = 0; i < count; ++i, ++found) {
      const T* peak = bins + places[i];
      const T slope = (peak[1] - peak[-1]) / 2, bend = peak[1] + peak[-1] - 2 * peak[0];
      const T shift = std::abs(slope) < std::abs(bend) ? -slope / bend : 0;
      hz[found] = (places[i] + double{shift}) * hz_per_bin;
      heights[found] = peak[0] + slope / 2 * shift;
    }
  }
  return found;
}

template <class T>
void frame_mean_squares(const Framing& framing, const T* samples, T* out) {
  using P = Pack<T>;
  measure_frames(framing, samples, out, [&](const T* frame, int64_t count) {
    const int64_t whole = count / P::kSize;
    const auto rest = P::load(frame + whole * P::kSize, count % P::kSize);
    const auto sums = sum_of(
        whole, [&](int64_t i) { return P::load(frame + i * P::kSize) * P::load(frame + i * P::kSize); });
    return P::sum(sums + rest * rest) / framing.length;
  });
}

template <class T>
void frame_crossings(const Framing& framing, const T* samples, double threshold, T* out) {
  measure_frames(framing, samples, out, [limit = static_cast<T>(-threshold)](const T* frame, int64_t count) {
    typename Pack<T>::Integer crossings = 0;
    for (int64_t i = 1; i < count; ++i) crossings += (frame[i] < limit) != (frame[i - 1] < limit);
    return static_cast<T>(crossings);
  });
}

#define DCF_INSTANTIATE(T)                                                                      \
  template bool spectral_moments(const Spectra<T>&, T*);                                        \
  template bool spectral_rolloff(const Spectra<T>&, double, T*);                                \
  template bool spectral_flatness(const Spectra<T>&, double, double, T*);                       \
  template bool spectral_extremes(const Spectra<T>&, const std::vector<ContrastBand>&, T*);     \
  template int64_t spectral_peaks(const Spectra<T>&, int64_t, int64_t, double, double, T*, T*); \
  template void frame_mean_squares(const Framing&, const T*, T*);                               \
  template void frame_crossings(const Framing&, const T*, double, T*);
DCF_INSTANTIATE(float)
DCF_INSTANTIATE(double)

}  // namespace dcf
