#include "common/mixup_batch.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace dcf {
namespace {

constexpr int kTileFrames = 64;
constexpr int64_t kValuesPerThread = 1 << 15;

// Calls body(index, count) on each vector's worth of [0, size). All counts but the last are constants.
template <class Body>
DCF_INLINE void for_each_vector(int size, const Body& body) {
  int index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, kLanes);
  if (index < size) body(index, size - index);
}

void mix_targets(const Mixture& mixture, const float* __restrict first, const float* __restrict second,
                 float* __restrict out, int64_t count) {
  const Mixture local = mixture;
  for (int64_t i = 0; i < count; ++i) out[i] = local.mix(first[i], second[i]);
}

// `kept` is zero for a masked mel band.
void mix_inputs(const MixupBatch op, int64_t index, const Mixture mixture, const float* kept, int begin,
                int end) {
  const Example example = op.plan[index];
  for (int frame = begin; frame < end; ++frame) {
    const float* first = mixture.first.features(op, frame);
    const float* second = mixture.second.features(op, frame);
    const bool masked = is_masked(example.time_masks, frame);
    for (int channel = 0; channel < op.channels; ++channel) {
      float* out = op.inputs + ((index * op.channels + channel) * op.frames + frame) * op.mels;
      if (masked) {
        std::fill_n(out, op.mels, 0.0f);
        continue;
      }
      for_each_vector(op.mels, [&](int mel, int count) __attribute__((always_inline)) {
        const int at = channel * op.mels + mel;
        const Vec mixed = mixture.mix(load_first(first + at, count), load_first(second + at, count));
        const Vec centred = mixed - load_first(op.mean + at, count);
        const Vec value = centred * load_first(op.scale + at, count) + example.level;
        store_first(out + mel, load(kept + mel) != 0 ? value : Vec{}, count);
      });
    }
  }
}

// A crop's targets at one frame, and for how many frames its clip and its run of equal targets go on.
struct TargetStretch {
  const float* values;
  int64_t frames;

  TargetStretch(const MixupBatch& op, const Crop& crop, int frame) {
    const int64_t row = crop.row(frame), found = target_row(op, row);
    values = op.frame_targets + found * op.classes;
    frames = crop.start + crop.length - row;
    if (op.run_starts && found + 1 < op.runs) frames = std::min(frames, op.run_starts[found + 1] - row);
  }
};

void mix_frame_targets(const MixupBatch& op, int64_t index, const Mixture& mixture, int begin, int end) {
  // Rows of targets are narrow, so take many frames at once.
  for (int frame = begin; frame < end;) {
    const TargetStretch first(op, mixture.first, frame), second(op, mixture.second, frame);
    const int64_t frames = std::min({int64_t{end - frame}, first.frames, second.frames});
    const int64_t size = frames * op.classes;
    float* out = op.mixed_frame_targets + (index * op.frames + frame) * op.classes;
    int64_t done = op.run_starts ? op.classes : size;
    mix_targets(mixture, first.values, second.values, out, done);
    for (; done < size; done *= 2) std::copy_n(out, std::min(done, size - done), out + done);
    frame += frames;
  }
}

}  // namespace

void mixup_batch(const MixupBatch& op, const Queue&) {
  const int64_t tiles = ceil_div(op.frames, kTileFrames);
  const int64_t tile_values = int64_t{kTileFrames} * op.channels * op.mels;
  const int parts = part_count(op.batch * tiles, kValuesPerThread / tile_values);
  const int64_t kept_stride = round_up(op.mels, kLanes) + 16;  // a cache line between threads
  std::vector<float> kept_by_part(parts * kept_stride);
  parallel_for(op.batch * tiles, parts, [&](int part, int64_t first_tile, int64_t last_tile) {
    float* kept = kept_by_part.data() + part * kept_stride;
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
      const int64_t index = tile / tiles;
      const int begin = tile % tiles * kTileFrames, end = std::min(begin + kTileFrames, op.frames);
      const Mixture mixture(op, op.plan[index]);
      if (begin == 0 || tile == first_tile) {
        for (int mel = 0; mel < op.mels; ++mel) kept[mel] = !is_masked(op.plan[index].mel_masks, mel);
      }
      mix_inputs(op, index, mixture, kept, begin, end);
      if (op.frame_targets) mix_frame_targets(op, index, mixture, begin, end);
      if (begin == 0) {
        mix_targets(mixture, op.clip_targets + mixture.first.clip * op.classes,
                    op.clip_targets + mixture.second.clip * op.classes,
                    op.mixed_clip_targets + index * op.classes, op.classes);
      }
    }
  });
}

}  // namespace dcf
