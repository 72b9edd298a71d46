#include "cpu/levels.h"

#include <atomic>
#include <vector>

#include "common/logmel.h"
#include "cpu/pack.h"
#include "cpu/parallel.h"

namespace dcf {
namespace {

// Waking a thread costs about as much as this many values do.
constexpr int64_t kValuesPerThread = 1 << 17;

template <class T, bool Squared>
DCF_INLINE auto powers(const T* values, int64_t count) {
  const auto loaded = Pack<T>::load(values, count);
  return Squared ? loaded * loaded : loaded;
}

// At least zero; NaN if a power is not finite.
template <class T, bool Squared>
T peak_power(const T* values, int64_t size) {
  using P = Pack<T>;
  constexpr int kChains = 4;
  typename P::Values peaks[kChains] = {}, poison[kChains] = {};
  const auto take = [&](int chain, typename P::Values power) {
    peaks[chain] = P::max(peaks[chain], power);
    poison[chain] += power * 0;
  };
  int64_t i = 0;
  for (; i + kChains * P::kSize <= size; i += kChains * P::kSize) {
    DCF_UNROLL
    for (int chain = 0; chain < kChains; ++chain)
      take(chain, powers<T, Squared>(values + i + chain * P::kSize, P::kSize));
  }
  for (; i < size; i += P::kSize) take(0, powers<T, Squared>(values + i, size - i));
  for (int chain = 1; chain < kChains; ++chain) take(0, peaks[chain] + poison[chain]);
  return P::largest(peaks[0]) + P::sum(poison[0]);
}

template <class T, bool Squared>
bool group_to_decibels(const Decibels& op, const T* values, int64_t size, T* out) {
  using P = Pack<T>;
  const T floor = op.floor, peak = std::max(peak_power<T, Squared>(values, size), floor);
  if (!std::isfinite(peak)) return false;
  const auto exactly = [](double power) { return static_cast<T>(10 * std::log10(power)); };
  const T shift = exactly(op.reference < 0 ? peak : std::max<T>(op.reference, floor));
  // The floor and the peak are rounded once, so that silence is -100 dB and a peak that is the reference 0
  // dB.
  const T highest = exactly(peak) - shift,
          lowest = std::max<T>(exactly(floor) - shift, highest - T(op.range));
  parallel_for(size, part_count(size, kValuesPerThread), [=](int, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += P::kSize) {
      const auto power = powers<T, Squared>(values + i, end - i);
      auto level = P::max(P::log(power) * (10 * std::numbers::log10e_v<T>)-shift, P::all(lowest));
      level = power > floor ? level : P::all(lowest);
      P::store(out + i, power < peak ? P::min(level, P::all(highest)) : P::all(highest), end - i);
    }
  });
  return true;
}

// out[i] is the sum of weights[j] * values[i + j * stride]. As the weights sum to zero, the middle value can
// be taken off first, which keeps the digits of a small slope on a large level.
template <class T>
DCF_INLINE void weigh(const T* values, int64_t stride, const T* weights, int width, int64_t count, T* out) {
  using P = Pack<T>;
  if (count < P::kSize) {
    for (int64_t i = 0; i < count; ++i) {
      T sum = 0;
      for (int j = 0; j < width; ++j)
        sum += weights[j] * (values[i + j * stride] - values[i + width / 2 * stride]);
      out[i] = sum;
    }
    return;
  }
  for (int64_t next = 0; next < count; next += P::kSize) {
    const int64_t i = std::min(next, count - P::kSize);
    const auto middle = P::load(values + i + width / 2 * stride);
    typename P::Values sum{};
    for (int j = 0; j < width; ++j) sum += weights[j] * (P::load(values + i + j * stride) - middle);
    P::store(out + i, sum);
  }
}

// The first-order smoother, in the form whose state scipy.signal.lfilter gives.
template <class T>
void smooth(double weight, const TimeAxis& shape, const T* values, double* state, T* out) {
  const auto step = [weight](T value, double& carried) {
    const double level = carried + weight * value;
    carried = (1 - weight) * level;
    return static_cast<T>(level);
  };
  const auto [outer, frames, inner] = shape;
  if (inner == 1) {
    // Several rows at a time, since each step waits for the one before.
    constexpr int64_t kRows = 8;
    for (int64_t first = 0; first < outer; first += kRows) {
      const int64_t last = std::min(first + kRows, outer);
      for (int64_t frame = 0; frame < frames; ++frame) {
        for (int64_t row = first; row < last; ++row)
          out[row * frames + frame] = step(values[row * frames + frame], state[row]);
      }
    }
    return;
  }
  for (int64_t row = 0; row < outer * frames; ++row) {
    double* carried = state + row / frames * inner;
    for (int64_t i = 0; i < inner; ++i) out[row * inner + i] = step(values[row * inner + i], carried[i]);
  }
}

// Replaces each smoothed level in `out`. Short loops over a block let the processor overlap their turns.
template <class T>
bool normalise(const Pcen& op, const T* values, int64_t count, T* out) {
  using P = Pack<T>;
  constexpr int kBlock = 32;
  const T eps = op.eps, gain = op.gain, power = op.power, per_bias = 1 / op.bias;
  const T scale = std::pow(op.bias, op.power);
  typename P::Values block[kBlock], poison{}, least{};
  for (int64_t first = 0; first < count; first += kBlock * P::kSize) {
    const int packs = std::min<int64_t>(kBlock, ceil_div(count - first, P::kSize));
    const auto each = [&](const auto& body) {
      for (int k = 0; k < packs; ++k) body(block[k], first + k * P::kSize);
    };
    each([&](auto& x, int64_t i) {
      const auto level = P::load(out + i, count - i);
      least = P::min(least, P::min(level, P::load(values + i, count - i)));
      poison += level * 0;
      x = P::log(level + eps) * -gain;
    });
    each([&](auto& x, int64_t i) { x = P::exp(x) * P::load(values + i, count - i); });
    if (op.power == 0) {
      each([&](auto& x, int64_t) { x = P::log1p(x); });
    } else if (op.bias == 0) {
      each([&](auto& x, int64_t) { x = x > 0 ? P::exp(P::log(x) * power) : x; });
    } else {
      each([&](auto& x, int64_t) { x = P::log1p(x * per_bias) * power; });
      each([&](auto& x, int64_t) { x = P::expm1(x) * scale; });
    }
    each([&](auto& x, int64_t i) { P::store(out + i, x, count - i); });
  }
  return P::sum(poison + least) == 0;
}

}  // namespace

template <class T>
bool to_decibels(const Decibels& op, const T* values, int64_t groups, int64_t size, T* out) {
  const auto run = op.of_amplitudes ? group_to_decibels<T, true> : group_to_decibels<T, false>;
  for (int64_t group = 0; group < groups; ++group) {
    if (!run(op, values + group * size, size, out + group * size)) return false;
  }
  return true;
}

template <class T>
void delta(const TimeAxis& shape, const T* values, const T* weights, int width, T* out) {
  const int64_t inner = shape.inner, size = shape.frames * inner, reach = width / 2;
  const int64_t last_window = size - width * inner;
  const int parts = part_count(shape.outer, kValuesPerThread / size);
  parallel_for(shape.outer, parts, [=](int, int64_t begin, int64_t end) {
    for (int64_t first = begin * size; first < end * size; first += size) {
      const auto apply = [&](int64_t window, int64_t row, int64_t count) {
        weigh(values + window, inner, weights + row * width, width, count, out + window + row * inner);
      };
      apply(first, reach, last_window + inner);
      for (int64_t row = 0; row < reach; ++row) {
        apply(first, row, inner);
        apply(first + last_window, reach + 1 + row, inner);
      }
    }
  });
}

// Each lane keeps its window sorted. One pass takes the oldest value out and puts the newest in.
template <class T>
void running_median(const TimeAxis& shape, const T* values, int width, T* out) {
  using P = Pack<T>;
  const int64_t frames = shape.frames, inner = shape.inner, packs = ceil_div(inner, P::kSize);
  const int parts = part_count(shape.outer * packs, kValuesPerThread / P::kSize / frames / width);
  const int64_t room = width + 1 + 4096 / sizeof(Vec);  // a page between threads
  std::vector<Vec> memory(parts * room);
  parallel_for(shape.outer * packs, parts, [&](int part, int64_t begin, int64_t end) {
    auto* sorted = reinterpret_cast<typename P::Values*>(memory.data() + part * room);
    const auto infinity = P::all(std::numeric_limits<T>::infinity());
    for (int64_t pack = begin; pack < end; ++pack) {
      const int64_t column = pack % packs * P::kSize, first = pack / packs * frames * inner + column;
      const auto at = [&](int64_t position) {
        return P::load(values + first + padded_index(position, frames, PadMode::symmetric) * inner,
                       inner - column);
      };
      std::fill_n(sorted, width + 1, infinity);
      for (int64_t frame = 1 - width; frame < frames; ++frame) {
        const auto newest = at(frame + (width - 1) / 2),
                   oldest = frame > 0 ? at(frame - 1 - width / 2) : infinity;
        auto below = -infinity;
        for (int i = 0; i < width; ++i) {
          const auto kept = sorted[i] < oldest ? sorted[i] : sorted[i + 1];
          sorted[i] = P::max(below, P::min(kept, newest));
          below = kept;
        }
        if (frame >= 0) P::store(out + first + frame * inner, sorted[width / 2], inner - column);
      }
    }
  });
}

template <class T>
bool pcen(const Pcen& op, const TimeAxis& shape, const T* values, double* state, T* out) {
  smooth(op.smoothing, shape, values, state, out);
  const int64_t count = shape.outer * shape.frames * shape.inner;
  std::atomic<bool> valid = true;
  parallel_for(count, part_count(count, kValuesPerThread / 4), [&](int, int64_t begin, int64_t end) {
    if (!normalise(op, values + begin, end - begin, out + begin)) valid = false;
  });
  return valid;
}

template bool to_decibels(const Decibels&, const float*, int64_t, int64_t, float*);
template bool to_decibels(const Decibels&, const double*, int64_t, int64_t, double*);
template void delta(const TimeAxis&, const float*, const float*, int, float*);
template void delta(const TimeAxis&, const double*, const double*, int, double*);
template void running_median(const TimeAxis&, const float*, int, float*);
template void running_median(const TimeAxis&, const double*, int, double*);
template bool pcen(const Pcen&, const TimeAxis&, const float*, double*, float*);
template bool pcen(const Pcen&, const TimeAxis&, const double*, double*, double*);

}  // namespace dcf
