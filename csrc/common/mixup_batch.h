// A training batch in one pass over the feature bank: crop, alter, mix inputs and targets, scale, mask.
#pragma once

#include <cmath>
#include <limits>

#include "common/portable.h"

namespace dcf {

constexpr int kMasks = 2, kKnots = 6;
constexpr int kSources = 3;  // the two crops that are mixed, and the background
// Times are in fixed point, so that every back end finds the same frames.
constexpr int kTickBits = 16, kTicksPerFrame = 1 << kTickBits;

struct Mask {
  int32_t begin, end;
};

// One row of a plan. dcasefast.ops.mixup_batch.EXAMPLE has the same layout.
struct Example {
  int64_t clips[2], offsets[2];
  float weight;  // of the first clip
  float level;   // added after scaling
  Mask time_masks[kMasks], mel_masks[kMasks];
};

// What is done to one crop before it is mixed. Zeros change nothing.
struct Alteration {
  int32_t speed;            // ticks, beyond one frame, that the crop advances by in a frame
  float shift;              // bands upwards; the edge bands repeat
  float equaliser[kKnots];  // added to the features: straight lines between evenly spaced bands
};

// What follows the Example in a row of a wide plan: dcasefast.ops.mixup_batch.AUGMENTED_EXAMPLE.
struct Augmentation {
  int64_t background_clip, background_offset;
  float background_weight;  // of its power; it has no targets
  float log2_per_unit;      // a feature x stands for the power 2^(x * this)
  float most_matching;      // the other crops are moved by up to this, so that they peak as high as the first
  int16_t mixes_powers;     // the two crops' powers are mixed, not their features
  int16_t unites_targets;   // each target is the larger of the two, not their mixture
  Alteration alterations[kSources];
};

struct Span {
  int64_t start, length;  // rows of the bank
};

// Where a span's features are, if not at its rows.
struct Place {
  int64_t value, frames;  // the first float, and how many frames are stored from there
};

struct MixupBatch {
  int64_t values, bank_rows, clips, runs, batch;
  int frames, channels, mels, classes;
  const float* features;  // (values), in frames of (channels, mels)
  const Span* spans;      // (clips)
  const Place* places;    // (clips) or null
  const float* padding;   // the frame that follows a place's own, or null
  const float *mean, *scale;
  const float* clip_targets;   // (clips, classes)
  const float* frame_targets;  // (bank_rows or runs, classes) or null
  const int64_t* run_starts;   // (runs) or null: each row of frame targets holds from this bank row on
  const int64_t* plan;         // (batch) rows: an Example, and if `augments` an Augmentation
  bool augments;
  float* inputs;               // (batch, channels, frames, mels)
  float* mixed_clip_targets;   // (batch, classes)
  float* mixed_frame_targets;  // (batch, frames, classes) or null

  DCF_INLINE const Example& example(int64_t index) const {
    const int64_t words = (sizeof(Example) + (augments ? sizeof(Augmentation) : 0)) / sizeof(int64_t);
    return *reinterpret_cast<const Example*>(plan + index * words);
  }

  DCF_INLINE const Augmentation& augmentation(int64_t index) const {
    return *reinterpret_cast<const Augmentation*>(&example(index) + 1);
  }
};

// A stretch of one clip. It starts over when it reaches the clip's end.
struct Crop {
  int64_t clip, start, length, offset;
  Place place;

  DCF_INLINE int64_t position(int64_t frame) const {
    const int64_t unwrapped = offset + frame;
    return unwrapped < length ? unwrapped : unwrapped % length;
  }

  DCF_INLINE int64_t row(int64_t frame) const { return start + position(frame); }

  DCF_INLINE const float* features(const MixupBatch& op, int64_t frame) const {
    const int64_t at = position(frame);
    return at < place.frames ? op.features + place.value + at * op.channels * op.mels : op.padding;
  }
};

// False, with a crop that is safe to read, if the plan, the span or its place points outside the bank.
DCF_INLINE bool find_crop(const MixupBatch& op, int64_t clip, int64_t offset, Crop& crop) {
  crop = {0, 0, 1, 0, {0, 1}};
  if (clip < 0 || clip >= op.clips) return false;
  const Span span = op.spans[clip];
  if (offset < 0 || offset >= span.length) return false;
  if (span.start < 0 || span.start > op.bank_rows - span.length) return false;
  const int width = op.channels * op.mels;
  Place place{0, span.length};
  if (op.places) {
    place = op.places[clip];
    if (place.value < 0 || place.value > op.values) return false;
    if (place.frames > (op.values - place.value) / width) return false;
    if (place.frames < span.length && !op.padding) return false;
  } else {
    place.value = span.start * width;
  }
  crop = {clip, span.start, span.length, offset, place};
  return true;
}

// The row of `frame_targets` that holds for a row of the bank.
DCF_INLINE int64_t target_row(const MixupBatch& op, int64_t row) {
  if (!op.run_starts) return row;
  int64_t low = 0, high = op.runs;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (op.run_starts[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

struct Mixture {
  Crop first, second;
  float weight;

  // A GPU cannot raise an error without a host sync, so every back end answers a bad example with NaN.
  DCF_INLINE Mixture(const MixupBatch& op, const Example& example) {
    const bool found_first = find_crop(op, example.clips[0], example.offsets[0], first);
    const bool found_second = find_crop(op, example.clips[1], example.offsets[1], second);
    weight = found_first && found_second ? example.weight : std::numeric_limits<float>::quiet_NaN();
  }

  template <class T>
  DCF_INLINE T mix(T of_first, T of_second) const {
    return weight * of_first + (1 - weight) * of_second;
  }
};

// A crop with its alteration, and its part in the mixture.
struct Source {
  Crop crop;
  int64_t advance;  // ticks for each frame
  int whole_shift;  // band m lies between the clip's bands m + whole_shift and the next
  float part_shift;
  float weight, gain;  // where powers are mixed, the weight is 1 and the gain stands for it
  bool is_used, adds_power;
  const float* equaliser;

  DCF_INLINE int64_t frame_before(int frame) const { return frame * advance >> kTickBits; }

  DCF_INLINE float part_frame(int frame) const {
    return static_cast<int>(frame * advance & (kTicksPerFrame - 1)) * (1.0f / kTicksPerFrame);
  }

  DCF_INLINE const float* targets(const MixupBatch& op, int frame) const {
    const int64_t nearest = (frame * advance + kTicksPerFrame / 2) >> kTickBits;
    return op.frame_targets + target_row(op, crop.row(nearest)) * op.classes;
  }

  // All that is added to a band.
  DCF_INLINE float level(int mel, int mels) const {
    const float place = mel * ((kKnots - 1.0f) / (mels > 1 ? mels - 1 : 1));
    const int knot = place < kKnots - 2 ? static_cast<int>(place) : kKnots - 2;
    return gain + equaliser[knot] + (place - knot) * (equaliser[knot + 1] - equaliser[knot]);
  }
};

template <class T>
DCF_INLINE T between(T from, T to, float part) {
  return from + part * (to - from);
}

struct AugmentedMixture {
  Source sources[kSources];
  float log2_per_unit, most_matching, target_weight;
  float fault;  // added to every result: zero, or NaN for a bad example
  bool unites_targets;

  DCF_INLINE AugmentedMixture(const MixupBatch& op, const Example& example, const Augmentation& extra)
      : log2_per_unit(extra.log2_per_unit),
        most_matching(extra.most_matching),
        target_weight(example.weight),
        unites_targets(extra.unites_targets) {
    const int64_t clips[] = {example.clips[0], example.clips[1], extra.background_clip};
    const int64_t offsets[] = {example.offsets[0], example.offsets[1], extra.background_offset};
    const float weights[] = {example.weight, 1 - example.weight, extra.background_weight};
    bool is_valid = true;
    DCF_UNROLL
    for (int i = 0; i < kSources; ++i) {
      Source& source = sources[i];
      const Alteration& alteration = extra.alterations[i];
      is_valid &= find_crop(op, clips[i], offsets[i], source.crop);
      const bool runs_forwards = alteration.speed >= -kTicksPerFrame;
      const bool stays_in_band = fabsf(alteration.shift) <= op.mels;
      is_valid &= runs_forwards && stays_in_band && weights[i] >= 0;
      source.advance = runs_forwards ? int64_t{kTicksPerFrame} + alteration.speed : 0;
      const float down = stays_in_band ? -alteration.shift : 0, whole = floorf(down);
      source.whole_shift = static_cast<int>(whole);
      source.part_shift = down - whole;
      source.equaliser = alteration.equaliser;
      source.is_used = weights[i] > 0;
      source.adds_power = extra.mixes_powers || i == kSources - 1;
      source.weight = source.adds_power ? 1 : weights[i];
      source.gain = source.adds_power && source.is_used ? log2f(weights[i]) / log2_per_unit : 0;
    }
    fault = is_valid ? 0 : std::numeric_limits<float>::quiet_NaN();
  }

  DCF_INLINE bool matches_peaks() const {
    return most_matching > 0 && (sources[1].is_used || sources[2].is_used);
  }

  // `peaks` are each crop's largest feature, before any alteration.
  DCF_INLINE void match(const float (&peaks)[kSources]) {
    DCF_UNROLL
    for (int i = 1; i < kSources; ++i) {
      sources[i].gain += fminf(fmaxf(peaks[0] - peaks[i], -most_matching), most_matching);
    }
  }

  DCF_INLINE float mix_targets(float first, float second) const {
    if (unites_targets) return (first > second ? first : second) + fault;
    return target_weight * first + (1 - target_weight) * second + fault;
  }

  // The mixture so far, with one more source. `log2_1p_exp2(x)` is log2(1 + 2^x), for x <= 0.
  template <class T, class Function>
  DCF_INLINE T add(const Source& source, T mixed, T value, const Function& log2_1p_exp2) const {
    if (!source.adds_power) return mixed + source.weight * value;
    const T louder = mixed > value ? mixed : value, quieter = mixed > value ? value : mixed;
    return louder + log2_1p_exp2((quieter - louder) * log2_per_unit) * (1 / log2_per_unit);
  }
};

DCF_INLINE bool is_masked(const Mask (&masks)[kMasks], int index) {
  bool masked = false;
  DCF_UNROLL
  for (int i = 0; i < kMasks; ++i) masked |= masks[i].begin <= index && index < masks[i].end;
  return masked;
}

void mixup_batch(const MixupBatch& op, const Queue& queue);

}  // namespace dcf
