#include "common/mixup_batch.h"
#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 256;
constexpr int kTileFrames = 32;
// Each tile of an augmented example may read its crops whole, to find their peaks.
constexpr int kMostAugmentedTiles = 8;

// A block takes kTileFrames frames of one example; a thread takes N mel bands at a time.
template <int N>
__global__ void __launch_bounds__(kThreads) mixup_batch_kernel(const MixupBatch op, unsigned tiles) {
  const int64_t index = blockIdx.x / tiles;
  const int begin = blockIdx.x % tiles * kTileFrames, frames = min(kTileFrames, op.frames - begin);
  const Example example = op.example(index);
  const Mixture mixture(op, example);

  const int width = op.channels * op.mels;
  for (int i = threadIdx.x * N; i < frames * width; i += kThreads * N) {
    const int frame = begin + i / width, at = i % width, channel = at / op.mels, mel = at % op.mels;
    Packet<float, N> out{};
    if (!is_masked(example.time_masks, frame)) {
      const auto first = load_packet<N>(mixture.first.features(op, frame) + at);
      const auto second = load_packet<N>(mixture.second.features(op, frame) + at);
      const auto mean = load_packet<N>(op.mean + at), scale = load_packet<N>(op.scale + at);
      DCF_UNROLL
      for (int j = 0; j < N; ++j) {
        const float value = (mixture.mix(first[j], second[j]) - mean[j]) * scale[j] + example.level;
        out[j] = is_masked(example.mel_masks, mel + j) ? 0.0f : value;
      }
    }
    store_packet(op.inputs + ((index * op.channels + channel) * op.frames + frame) * op.mels + mel, out);
  }

  if (op.frame_targets) {
    float* out = op.mixed_frame_targets + (index * op.frames + begin) * op.classes;
    for (int i = threadIdx.x; i < frames * op.classes; i += kThreads) {
      const int frame = begin + i / op.classes, label = i % op.classes;
      out[i] = mixture.mix(op.frame_targets[target_row(op, mixture.first.row(frame)) * op.classes + label],
                           op.frame_targets[target_row(op, mixture.second.row(frame)) * op.classes + label]);
    }
  }

  if (begin == 0) {
    for (int label = threadIdx.x; label < op.classes; label += kThreads) {
      op.mixed_clip_targets[index * op.classes + label] =
          mixture.mix(op.clip_targets[mixture.first.clip * op.classes + label],
                      op.clip_targets[mixture.second.clip * op.classes + label]);
    }
  }
}

__device__ float altered(const MixupBatch& op, const Source& source, int frame, int channel, int mel) {
  const int64_t before = source.frame_before(frame);
  const float part = source.part_frame(frame);
  const float* from = source.crop.features(op, before) + channel * op.mels;
  const float* to = part > 0 ? source.crop.features(op, before + 1) + channel * op.mels : from;
  const int lower = min(max(mel + source.whole_shift, 0), op.mels - 1);
  const int upper = min(max(mel + source.whole_shift + 1, 0), op.mels - 1);
  const float value = between(between(from[lower], to[lower], part), between(from[upper], to[upper], part),
                              source.part_shift);
  return value + source.level(mel, op.mels);
}

// The whole block calls this, and each thread gets the result.
__device__ float peak_of(const MixupBatch& op, const Crop& crop) {
  float* peaks = shared_memory<float>();
  const int width = op.channels * op.mels;
  float peak = -INFINITY;
  for (int64_t i = threadIdx.x; i < int64_t{op.frames} * width; i += kThreads) {
    peak = fmaxf(peak, crop.features(op, i / width)[i % width]);
  }
  __syncthreads();  // the last call's result has been read
  peaks[threadIdx.x] = peak;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) peaks[threadIdx.x] = fmaxf(peaks[threadIdx.x], peaks[threadIdx.x + half]);
  }
  __syncthreads();
  return peaks[0];
}

// A block takes one of an example's `tiles`. A thread takes one band at a time, since a shifted crop is not
// aligned.
__global__ void __launch_bounds__(kThreads, 1)
    mixup_batch_augmented_kernel(const MixupBatch op, unsigned tiles) {
  const int64_t index = blockIdx.x / tiles;
  const int tile_frames = ceil_div<int>(op.frames, tiles), begin = blockIdx.x % tiles * tile_frames;
  const int64_t frames = min(tile_frames, op.frames - begin);
  const Example example = op.example(index);
  AugmentedMixture mixture(op, example, op.augmentation(index));
  if (mixture.matches_peaks()) {
    float peaks[kSources] = {};
    DCF_UNROLL
    for (int which = 0; which < kSources; ++which) {
      if (which == 0 || mixture.sources[which].is_used)
        peaks[which] = peak_of(op, mixture.sources[which].crop);
    }
    mixture.match(peaks);
  }
  const auto softplus = [](float x) { return log2f(1 + exp2f(x)); };

  const int width = op.channels * op.mels;
  for (int64_t i = threadIdx.x; i < frames * width; i += kThreads) {
    const int frame = begin + i / width, at = i % width, channel = at / op.mels, mel = at % op.mels;
    float out = 0;
    if (!is_masked(example.time_masks, frame) && !is_masked(example.mel_masks, mel)) {
      bool is_first = true;
      DCF_UNROLL
      for (int which = 0; which < kSources; ++which) {
        const Source& source = mixture.sources[which];
        if (!source.is_used) continue;
        const float value = altered(op, source, frame, channel, mel);
        out = is_first ? source.weight * value : mixture.add(source, out, value, softplus);
        is_first = false;
      }
      out = (out - op.mean[at]) * op.scale[at] + example.level + mixture.fault;
    }
    op.inputs[((index * op.channels + channel) * op.frames + frame) * op.mels + mel] = out;
  }

  const Source &first = mixture.sources[0], &second = mixture.sources[1];
  if (op.frame_targets) {
    float* out = op.mixed_frame_targets + (index * op.frames + begin) * op.classes;
    for (int64_t i = threadIdx.x; i < frames * op.classes; i += kThreads) {
      const int frame = begin + i / op.classes, label = i % op.classes;
      out[i] = mixture.mix_targets(first.targets(op, frame)[label], second.targets(op, frame)[label]);
    }
  }

  if (begin == 0) {
    for (int label = threadIdx.x; label < op.classes; label += kThreads) {
      op.mixed_clip_targets[index * op.classes + label] =
          mixture.mix_targets(op.clip_targets[first.crop.clip * op.classes + label],
                              op.clip_targets[second.crop.clip * op.classes + label]);
    }
  }
}

}  // namespace

void mixup_batch(const MixupBatch& op, const Queue& queue) {
  if (op.batch == 0) return;
  int64_t tiles = ceil_div(op.frames, kTileFrames);
  if (op.augments) tiles = std::min<int64_t>(tiles, kMostAugmentedTiles);
  if (op.batch * tiles > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the batch has too many frames for one launch");
  }
  const bool wide = op.mels % 4 == 0 && !op.places && is_aligned(op.features, 16) &&
                    is_aligned(op.mean, 16) && is_aligned(op.inputs, 16);
  const auto plain = wide ? mixup_batch_kernel<4> : mixup_batch_kernel<1>;
  const size_t shared_bytes = op.augments ? kThreads * sizeof(float) : 0;
  launch(op.augments ? mixup_batch_augmented_kernel : plain, dim3(op.batch * tiles), dim3(kThreads),
         shared_bytes, queue, op, static_cast<unsigned>(tiles));
}

}  // namespace dcf
