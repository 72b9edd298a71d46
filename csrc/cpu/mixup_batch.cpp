#include "common/mixup_batch.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/vector_math.h"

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
  const Example example = op.example(index);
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

// log2(1 + 2^x) for x <= 0.
DCF_INLINE Vec log2_1p_exp2(Vec x) {
  x = x < -30 ? broadcast(-30) : x;
  const IntVec whole = __builtin_convertvector(x - 0.5f, IntVec);
  const Vec y = (x - __builtin_convertvector(whole, Vec)) * 0.69314718056f;  // |y| < 0.35
  const Vec series =
      1 + y * (1 + y * (1 / 2.0f + y * (1 / 6.0f + y * (1 / 24.0f + y * (1 / 120.0f + y * (1 / 720.0f))))));
  return Math<Vec>::log2(1 + series * reinterpret_cast<Vec>((whole + 127) * (1 << 23)));
}

// One thread's memory for the augmented form. Rows are whole vectors, with room for one band more.
struct Workspace {
  int stride;
  float *levels, *rows;  // (kSources, stride) and (kTileFrames, stride)

  static int64_t size(int mels) { return int64_t{kSources + kTileFrames} * round_up(mels + 1, kLanes); }
  Workspace(float* memory, int mels)
      : stride(round_up(mels + 1, kLanes)), levels(memory), rows(memory + int64_t{kSources} * stride) {}
};

// Fills the workspace's rows with one channel of a source, stretched, and shifted by whole bands.
void read_source(const MixupBatch op, const Source source, int channel, int begin, int end,
                 const Workspace work) {
  const int first = std::clamp(-source.whole_shift, 0, op.mels + 1);
  const int last = std::clamp(op.mels - source.whole_shift, first, op.mels + 1);
  for (int frame = begin; frame < end; ++frame) {
    const int64_t before = source.frame_before(frame);
    const float part = source.part_frame(frame);
    const float* from = source.crop.features(op, before) + channel * op.mels;
    const float* to = part > 0 ? source.crop.features(op, before + 1) + channel * op.mels : from;
    float* row = work.rows + int64_t{frame - begin} * work.stride;
    std::fill(row, row + first, between(from[0], to[0], part));
    for_each_vector(last - first, [&](int mel, int count) __attribute__((always_inline)) {
      const int at = first + source.whole_shift + mel;
      const Vec value = between(load_first(from + at, count), load_first(to + at, count), part);
      store_first(row + first + mel, value, count);
    });
    std::fill(row + last, row + op.mels + 1, between(from[op.mels - 1], to[op.mels - 1], part));
  }
}

// Mixes the workspace's rows into `out`, or if `IsFirst` starts the mixture with them.
template <bool IsFirst>
void add_source(const AugmentedMixture mixture, int which, const Workspace work, int frames, int mels,
                float* out) {
  const Source source = mixture.sources[which];
  const float* levels = work.levels + which * work.stride;
  const auto softplus = [](Vec x) __attribute__((always_inline)) { return log2_1p_exp2(x); };
  for (int64_t frame = 0; frame < frames; ++frame, out += mels) {
    const float* row = work.rows + frame * work.stride;
    for_each_vector(mels, [&](int mel, int count) __attribute__((always_inline)) {
      const Vec shifted = between(load(row + mel), load_first(row + mel + 1, count), source.part_shift);
      const Vec value = shifted + load(levels + mel);
      if constexpr (IsFirst) {
        store_first(out + mel, source.weight * value, count);
      } else {
        store_first(out + mel, mixture.add(source, load_first(out + mel, count), value, softplus), count);
      }
    });
  }
}

void augment_inputs(const MixupBatch op, int64_t index, const AugmentedMixture& mixture, const float* kept,
                    int begin, int end, const Workspace& work) {
  const Example example = op.example(index);
  const float level = example.level + mixture.fault;
  for (int channel = 0; channel < op.channels; ++channel) {
    float* out = op.inputs + ((index * op.channels + channel) * op.frames + begin) * op.mels;
    bool is_first = true;
    for (int which = 0; which < kSources; ++which) {
      if (!mixture.sources[which].is_used) continue;
      read_source(op, mixture.sources[which], channel, begin, end, work);
      (is_first ? add_source<true> : add_source<false>)(mixture, which, work, end - begin, op.mels, out);
      is_first = false;
    }
    for (int frame = begin; frame < end; ++frame, out += op.mels) {
      if (is_masked(example.time_masks, frame)) {
        std::fill_n(out, op.mels, 0.0f);
        continue;
      }
      for_each_vector(op.mels, [&](int mel, int count) __attribute__((always_inline)) {
        const int at = channel * op.mels + mel;
        const Vec centred = load_first(out + mel, count) - load_first(op.mean + at, count);
        const Vec value = centred * load_first(op.scale + at, count) + level;
        store_first(out + mel, load(kept + mel) != 0 ? value : Vec{}, count);
      });
    }
  }
}

void augment_targets(const AugmentedMixture mixture, const float* __restrict first,
                     const float* __restrict second, float* __restrict out, int classes) {
  for (int i = 0; i < classes; ++i) out[i] = mixture.mix_targets(first[i], second[i]);
}

float peak_of(const MixupBatch& op, const Crop& crop) {
  const int width = op.channels * op.mels, whole = width / kLanes * kLanes;
  float peak = -std::numeric_limits<float>::infinity();
  Vec peaks = broadcast(peak);
  for (int frame = 0; frame < op.frames; ++frame) {
    const float* values = crop.features(op, frame);
    for (int at = 0; at < whole; at += kLanes) peaks = load(values + at) > peaks ? load(values + at) : peaks;
    for (int at = whole; at < width; ++at) peak = std::max(peak, values[at]);
  }
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  return peak;
}

// `is_new` says that the workspace does not hold this example's levels yet.
void augment_tile(const MixupBatch& op, int64_t index, const float* kept, int begin, int end, bool is_new,
                  const Workspace& work) {
  AugmentedMixture mixture(op, op.example(index), op.augmentation(index));
  if (is_new && mixture.matches_peaks()) {
    float peaks[kSources] = {};
    for (int which = 0; which < kSources; ++which) {
      if (which == 0 || mixture.sources[which].is_used)
        peaks[which] = peak_of(op, mixture.sources[which].crop);
    }
    mixture.match(peaks);
  }
  for (int which = 0; is_new && which < kSources; ++which) {
    if (!mixture.sources[which].is_used) continue;
    float* levels = work.levels + which * work.stride;
    for (int mel = 0; mel < op.mels; ++mel) levels[mel] = mixture.sources[which].level(mel, op.mels);
  }
  augment_inputs(op, index, mixture, kept, begin, end, work);
  const Source &first = mixture.sources[0], &second = mixture.sources[1];
  for (int frame = begin; op.frame_targets && frame < end; ++frame) {
    augment_targets(mixture, first.targets(op, frame), second.targets(op, frame),
                    op.mixed_frame_targets + (index * op.frames + frame) * op.classes, op.classes);
  }
  if (begin == 0) {
    augment_targets(mixture, op.clip_targets + first.crop.clip * op.classes,
                    op.clip_targets + second.crop.clip * op.classes,
                    op.mixed_clip_targets + index * op.classes, op.classes);
  }
}

}  // namespace

void mixup_batch(const MixupBatch& op, const Queue&) {
  const int64_t tiles = ceil_div(op.frames, kTileFrames);
  const int64_t tile_values = int64_t{kTileFrames} * op.channels * op.mels;
  const int parts = part_count(op.batch * tiles, kValuesPerThread / tile_values);
  const int64_t kept_size = round_up(op.mels, kLanes);
  // A cache line lies between threads.
  const int64_t part_size = kept_size + (op.augments ? Workspace::size(op.mels) : 0) + 16;
  std::vector<float> memory(parts * part_size);
  parallel_for(op.batch * tiles, parts, [&](int part, int64_t first_tile, int64_t last_tile) {
    float* kept = memory.data() + part * part_size;
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
      const int64_t index = tile / tiles;
      const int begin = tile % tiles * kTileFrames, end = std::min(begin + kTileFrames, op.frames);
      const bool is_new = begin == 0 || tile == first_tile;
      if (is_new) {
        for (int mel = 0; mel < op.mels; ++mel) kept[mel] = !is_masked(op.example(index).mel_masks, mel);
      }
      if (op.augments) {
        augment_tile(op, index, kept, begin, end, is_new, Workspace(kept + kept_size, op.mels));
        continue;
      }
      const Mixture mixture(op, op.example(index));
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
