// Batch norm, ReLU and pooling a patch at a time, for their own kernels and for the convolutions.
#pragma once

#include "common/bn_relu_pool.h"
#include "cpu/patch.h"

namespace dcf {

// Gathers a map's per-channel mean and variance.
class Moments {
 public:
  Moments(const MapShape& shape, int parts) : shape_(shape), sums_(parts, 2, shape.channels) {}

  void add(const Patch& patch, View values, int part);
  void record(const Statistics& statistics) const;

 private:
  MapShape shape_;
  ChannelSums sums_;
};

// For one vector of channels.
struct ChannelConstants {
  Vec mean, scale, bias;
  Vec floor;          // zero, or minus infinity without ReLU
  Vec slope, offset;  // of a MomentGradient
};

// pool(relu(batch_norm(y))). Patches are in its own coordinates, after pooling.
class NormalisedMap final : public Activation {
 public:
  explicit NormalisedMap(const BnReluPool& op);

  // As `write`, from values of y that are held elsewhere.
  void apply(const Patch& patch, View y, View target) const;
  void write(const Patch& patch, View target) const override;
  void list(const Patch& patch, Prefetcher& upcoming) const override;
  ChannelSums new_sums(int parts) const override { return {parts, 2, op_.shape.channels}; }
  void add_gradient(const Patch& patch, View gradient, ChannelSums& sums, int part) const override;
  void finish(const ChannelSums& sums, float* grad_weight, float* grad_bias) const;

 private:
  friend class NormalisedGradient;

  View y_under(const Patch& patch) const { return Map(op_.shape, op_.y).view(unpooled(patch, op_.pool)); }

  BnReluPool op_;
  std::vector<ChannelConstants> constants_;
};

// The gradient of y, from those of the output, weight and bias. Patches start at even rows and columns.
class NormalisedGradient final : public Source {
 public:
  NormalisedGradient(const BnReluPool& op, const BnReluPoolGradients& gradients);

  void write(const Patch& patch, View target) const override;
  void list(const Patch& patch, Prefetcher& upcoming) const override;

 private:
  NormalisedMap forward_;
  Map grad_out_;
};

}  // namespace dcf
