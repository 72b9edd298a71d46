#include "common/logmel_finish.h"

#include <cmath>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace dcf {
namespace {

void limit_range(float* values, int64_t count, float range) {
  Vec peaks = broadcast(-INFINITY);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) peaks = load(values + i) > peaks ? load(values + i) : peaks;
  float peak = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  for (; i < count; ++i) peak = std::max(peak, values[i]);
  const float floor = peak - range;
  for (i = 0; i < count; ++i) values[i] = std::max(values[i], floor);
}

void write_deltas(const LogMelFinish op, int64_t clip, const float* source, float* target) {
  for (int64_t frame = 0; frame < op.frames; ++frame) {
    for (int64_t mel = 0; mel < op.mels; mel += kLanes) {
      const int count = std::min<int64_t>(kLanes, op.mels - mel);
      const auto read = [=](int64_t t) { return load_first(source + t * op.mels + mel, count); };
      store_first(target + frame * op.mels + mel, op.delta<Vec>(clip, frame, read), count);
    }
  }
}

}  // namespace

void logmel_finish(const LogMelFinish& op, const Queue&) {
  constexpr int64_t kValuesPerThread = 1 << 15;
  const int parts = part_count(op.clips, kValuesPerThread / (op.frames * op.mels));
  parallel_for(op.clips, parts, [&](int, int64_t begin, int64_t end) {
    for (int64_t clip = begin; clip < end; ++clip) {
      if (op.range >= 0) limit_range(op.map(clip, 0), op.frames * op.mels, op.range);
      for (int channel = 1; channel < op.channels; ++channel) {
        write_deltas(op, clip, op.map(clip, channel - 1), op.map(clip, channel));
      }
    }
  });
}

}  // namespace dcf
