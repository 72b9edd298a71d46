// The first layer a patch at a time, for its own kernels and for the convolution that follows it.
#pragma once

#include "common/first_layer.h"
#include "cpu/patch.h"

namespace dcf {

// A copy of x with its zero padding, less a constant for each input channel.
class PaddedInput {
 public:
  PaddedInput(const FirstConvolution& conv, const float (&centres)[4], const Queue& queue);

  // Where the filter's first tap lies for this pixel of the convolution.
  const float* at(int64_t image, int64_t row, int64_t column) const {
    return data_ + image * image_size_ + row * pitch + column;
  }

  int64_t pitch;
  std::vector<int64_t> tap_offsets;

 private:
  int64_t image_size_;
  float* data_;
};

// pool(relu(batch_norm(conv(x)))). Patches are in its own coordinates, after pooling.
class FirstLayerMap final : public Activation {
 public:
  FirstLayerMap(const FirstLayer& op, const Queue& queue);

  void write(const Patch& patch, View target) const override;
  void list(const Patch&, Prefetcher&) const override {}  // x is small enough to be in cache
  ChannelSums new_sums(int parts) const override {
    return {parts, op_.conv.taps() + 1, op_.conv.shape.channels};
  }
  void add_gradient(const Patch& patch, View gradient, ChannelSums& sums, int part) const override;
  void finish(const ChannelSums& sums, const FirstLayerGradients& gradients) const;
  // Writes grad_x, once `finish` has written the other gradients.
  void write_input_gradient(const FirstLayerGradients& gradients, const Queue& queue) const;

 private:
  template <Pool pool, int vectors>
  void convolve(const float* x, int64_t channel, Vec (&values)[vectors][4]) const;
  template <Pool pool, int vectors>
  void write_strip(Patch patch, View target, int64_t strip) const;
  template <int vectors>
  void add_strip_gradient(const Patch& patch, View gradient, int64_t strip, ChannelSums& sums,
                          int part) const;
  template <Pool pool, int vectors, class Body>
  void for_each_share(const Patch& patch, View gradient, int64_t strip, const Body& body) const;
  void write_conv_gradient(const Patch& patch, const FirstLayerGradients& gradients, View target) const;

  FirstLayer op_;
  PaddedInput input_;
  int64_t padded_channels_;
  float* filters_;  // (taps + 1, padded channels): the filters times batch norm's scale, then its shift
};

}  // namespace dcf
