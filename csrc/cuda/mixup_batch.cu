#include "common/mixup_batch.h"
#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 256;
constexpr int kTileFrames = 32;

// A block takes kTileFrames frames of one example; a thread takes N mel bands at a time.
template <int N>
__global__ void __launch_bounds__(kThreads) mixup_batch_kernel(const MixupBatch op, unsigned tiles) {
  const int64_t index = blockIdx.x / tiles;
  const int begin = blockIdx.x % tiles * kTileFrames, frames = min(kTileFrames, op.frames - begin);
  const Example example = op.plan[index];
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

}  // namespace

void mixup_batch(const MixupBatch& op, const Queue& queue) {
  if (op.batch == 0) return;
  const int64_t tiles = ceil_div(op.frames, kTileFrames);
  if (op.batch * tiles > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the batch has too many frames for one launch");
  }
  const bool wide = op.mels % 4 == 0 && !op.places && is_aligned(op.features, 16) &&
                    is_aligned(op.mean, 16) && is_aligned(op.inputs, 16);
  launch(wide ? mixup_batch_kernel<4> : mixup_batch_kernel<1>, dim3(op.batch * tiles), dim3(kThreads), 0,
         queue, op, static_cast<unsigned>(tiles));
}

}  // namespace dcf
