// What the stages' kernels share: how they finish their results, and read their gradients.
#pragma once

#include "common/stage.h"
#include "cpu/bn_activation.h"
#include "cpu/bn_relu_pool.h"

namespace dcf {

// Per-channel sums over each piece of each image. No two threads share a piece's channels.
class ImageSums {
 public:
  ImageSums(const MapShape& shape, int64_t pieces, float* target)
      : shape_(shape),
        pieces_(pieces),
        target_(target),
        sums_(target ? shape.batch * pieces : 0, shape.channels) {}

  // Null if there is no target.
  float* of(int64_t piece, int64_t first_channel = 0) {
    return target_ ? sums_[piece] + first_channel : nullptr;
  }
  void record(double factor);

 private:
  MapShape shape_;
  int64_t pieces_;
  float* target_;
  Workspace sums_;
};

// Finishes a convolution's results in place, just after they are written.
class StageWriter {
 public:
  StageWriter(const MapShape& shape, const StageResults& results, int parts, int64_t pieces);

  void finish(int part, int64_t piece, int64_t first_pixel, const Run& run);
  void close();

 private:
  MapShape shape_;
  const StageResults& results_;
  Activator activator_;
  std::optional<Moments> moments_;
  ImageSums means_;
};

// The whole gradient of a convolution's result: its own, and that through its mean and variance.
class GradientReader {
 public:
  GradientReader(const MapShape& shape, const StageGradients& gradients);

  // The run has every channel.
  void read(int64_t first_pixel, const Run& run, const Pixels& target) const;

 private:
  struct Constants {
    Vec mean, slope, offset;
  };

  Pixels grad_y_, y_;
  std::vector<Constants> constants_;
};

}  // namespace dcf
