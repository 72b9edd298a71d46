// Checks shared by the bindings of every kernel that has a batch norm in it.
#pragma once

#include <tuple>

#include "bindings/module.h"
#include "common/nonlinearity.h"

namespace dcf {

// (mean, variance, weight, bias, eps)
using NormalisationArrays = std::tuple<Array, Array, Array, Array, float>;
// (mean, variance, running_mean or None, running_variance or None, batches_tracked or None, momentum)
using StatisticsArrays = std::tuple<Array, Array, Array, Array, Array, float>;

inline Normalisation checked(const NormalisationArrays& arrays, int64_t channels) {
  const auto& [mean, variance, weight, bias, eps] = arrays;
  return {mean.dense<float>("mean", channels), variance.dense<float>("variance", channels),
          weight.dense<float>("weight", channels), bias.dense<float>("bias", channels), eps};
}

inline Statistics checked(const StatisticsArrays& arrays, int64_t channels) {
  const auto& [mean, variance, running_mean, running_variance, batches_tracked, momentum] = arrays;
  require(running_mean.given == running_variance.given, "running_mean", "needs running_variance");
  return {mean.dense<float>("mean", channels),
          variance.dense<float>("variance", channels),
          running_mean.dense_or_null<float>("running_mean", channels),
          running_variance.dense_or_null<float>("running_variance", channels),
          batches_tracked.dense_or_null<int64_t>("batches_tracked", 1),
          momentum};
}

// (name, leaky ReLU's slope)
using NamedNonlinearity = std::tuple<std::string, float>;

inline Nonlinearity checked(const NamedNonlinearity& named, Curve last = Curve::gelu) {
  const char* names[] = {"none", "ReLU", "ReLU6",   "LeakyReLU",  "Hardswish",
                         "SiLU", "GELU", "Sigmoid", "Hardsigmoid"};
  const int count = static_cast<int>(last) + 1;
  int index = 0;
  while (index < count && std::get<0>(named) != names[index]) ++index;
  require(index < count, "activation", "is not one that this kernel takes");
  return {static_cast<Curve>(index), std::get<1>(named)};
}

inline Pool pool_named(const std::string& name) {
  require(name == "none" || name == "avg" || name == "max", "pool", "must be 'none', 'avg' or 'max'");
  return name == "none" ? Pool::none : name == "avg" ? Pool::average : Pool::max;
}

inline MapShape shape_of(const char* name, const Array& map) {
  require(map.shape.size() == 4 && map.size() > 0, name, "must have four axes, none of them empty");
  return {map.shape[0], map.shape[2], map.shape[3], map.shape[1]};
}

inline void* checked_map(const char* name, const Array& map, DType dtype, const MapShape& shape) {
  return map.map(name, dtype, {shape.batch, shape.channels, shape.height, shape.width});
}

}  // namespace dcf
