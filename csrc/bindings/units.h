// Checked descriptions of units, for their own bindings and for the convolutions that read their output.
#pragma once

#include "bindings/batch_norm.h"
#include "common/bn_relu_pool.h"
#include "common/first_layer.h"

namespace dcf {

inline BnReluPool describe_unit(const Array& y, const NormalisationArrays& norm, bool relu,
                                const std::string& pool) {
  const MapShape shape = shape_of("y", y);
  const void* data = checked_map("y", y, y.dtype, shape);
  return {shape, y.dtype, data, checked(norm, shape.channels), relu, pool_named(pool)};
}

inline int filter_size(const Array& filters, int64_t in_channels) {
  require(filters.shape.size() == 4 && filters.shape[0] > 0 && filters.shape[1] == in_channels, "filters",
          "must be (channels, the input's channels, size, size)");
  const int64_t size = filters.shape[2];
  require((size == 3 || size == 5) && filters.shape[3] == size, "filters", "must be 3x3 or 5x5");
  return static_cast<int>(size);
}

inline FirstConvolution describe_first_convolution(const Array& x, const Array& filters) {
  MapShape shape = shape_of("x", x);
  const int64_t in_channels = shape.channels;
  require(in_channels <= 4, "x", "must have 1 to 4 channels");
  const int size = filter_size(filters, in_channels);
  shape.channels = filters.shape[0];
  return {shape, static_cast<int>(in_channels), size, x.dense<float>("x", x.size()),
          filters.dense<float>("filters", filters.size())};
}

inline FirstLayer describe_first_layer(const Array& x, const Array& filters, const Array& moments,
                                       const NormalisationArrays& norm, const std::string& pool,
                                       DType dtype) {
  const FirstConvolution conv = describe_first_convolution(x, filters);
  const int taps = conv.taps();
  const PatchMoments patches{moments.dense_or_null<double>("moments", (1 + taps) * taps), taps};
  return {conv, patches, checked(norm, conv.shape.channels), pool_named(pool), dtype};
}

}  // namespace dcf
