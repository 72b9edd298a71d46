#include "cpu/bn_relu_pool.h"

#include <limits>

namespace dcf {
namespace {

// A vector of channels from each pixel of a patch. It prefetches the patch below, which usually comes next.
struct Reader {
  View view;
  int64_t ahead;
  int lanes;

  DCF_INLINE Reader(View patch, int64_t rows, int64_t channel, int lanes)
      : view{patch.data + channel, patch.row_stride, patch.pixel_stride},
        ahead(rows * patch.row_stride),
        lanes(lanes) {}

  DCF_INLINE Vec operator()(int64_t row, int64_t column) const {
    const float* source = view.at(row, column);
    __builtin_prefetch(source + ahead, 0, 2);
    return load_first(source, lanes);
  }
};

template <Pool pool>
constexpr int kSide = pool == Pool::none ? 1 : 2;

template <class Body>
DCF_INLINE void for_each_pixel(const Patch& patch, const Body& body) {
  const int64_t rows = patch.rows, columns = patch.columns;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) body(row, column);
  }
}

// target = combine(first, second), over whole maps.
template <class Combine>
void combine_maps(const Patch& patch, View first, View second, View target, const Combine& combine) {
  for (int64_t row = 0; row < patch.rows; ++row) {
    const float *a = first.at(row, 0), *b = second.at(row, 0);
    float* result = target.at(row, 0);
    for_each_vector(patch.columns * patch.channels, [&](int64_t i, int lanes) {
      store_first(result + i, combine(load_first(a + i, lanes), load_first(b + i, lanes)), lanes);
    });
  }
}

}  // namespace

// Sums are taken about the patch's first value, so that a large mean costs no precision.
void Moments::add(const Patch& patch, View values, int part) {
  const double count = patch.rows * patch.columns;
  for_each_vector(patch.channels, [&](int64_t channel, int lanes) {
    const Reader read(values, patch.rows, channel, lanes);
    const Vec pivot = read(0, 0);
    Vec sum{}, squares{};
    for_each_pixel(patch, [&](int64_t row, int64_t column) {
      const Vec offset = read(row, column) - pivot;
      sum += offset;
      squares += offset * offset;
    });
    const DoubleVec total = widen(pivot) * count + widen(sum);
    sums_.add(part, 0, patch.first_channel + channel, total);
    sums_.add(part, 1, patch.first_channel + channel, widen(pivot) * (total + widen(sum)) + widen(squares));
  });
}

void Moments::record(const Statistics& statistics) const {
  const double count = shape_.pixels();
  for (int64_t channel = 0; channel < shape_.channels; ++channel) {
    const double mean = sums_.total(0, channel) / count;
    statistics.record(channel, mean, sums_.total(1, channel) / count - mean * mean, count);
  }
}

// One vector of channels' constants. Without ReLU the floor is minus infinity.
struct NormalisedMap::Channels {
  Vec mean, scale, bias, floor;

  DCF_INLINE Vec activate(Vec centred) const {
    const Vec value = centred * scale + bias;
    return value < floor ? floor : value;
  }

  // For each pixel under one output: y - mean, and the gradient at batch norm's output.
  template <Pool pool>
  DCF_INLINE void backward(const Reader& y, int64_t row, int64_t column, Vec gradient, Vec (&centred)[4],
                           Vec (&shares)[4]) const {
    constexpr int side = kSide<pool>;
    Vec window[4];
    DCF_UNROLL
    for (int i = 0; i < side * side; ++i) {
      centred[i] = y(side * row + i / 2, side * column + i % 2) - mean;
      window[i] = activate(centred[i]);
    }
    shares[0] = gradient;
    if constexpr (pool != Pool::none) unpool_gradient(pool, window, gradient, shares);
    DCF_UNROLL
    for (int i = 0; i < side * side; ++i) shares[i] = window[i] <= floor ? Vec{} : shares[i];
  }
};

NormalisedMap::NormalisedMap(const BnReluPool& op) : op_(op), scale_(op.shape.channels) {
  for (int64_t channel = 0; channel < op.shape.channels; ++channel) scale_[channel] = op.norm.scale(channel);
}

DCF_INLINE NormalisedMap::Channels NormalisedMap::channels_at(int64_t channel, int lanes) const {
  return {load_first(op_.norm.mean + channel, lanes), load_first(&scale_[channel], lanes),
          load_first(op_.norm.bias + channel, lanes),
          broadcast(op_.relu ? 0.0f : -std::numeric_limits<float>::infinity())};
}

void NormalisedMap::apply(const Patch& patch, View y, View target) const {
  with_pool(op_.pool, [&](auto pool) {
    for_each_vector(patch.channels, [&, target](int64_t channel, int lanes) {
      constexpr int side = kSide<pool>;
      const Channels norm = channels_at(patch.first_channel + channel, lanes);
      const Reader read(y, side * patch.rows, channel, lanes);
      for_each_pixel(patch, [&](int64_t row, int64_t column) {
        Vec window[4];
        DCF_UNROLL
        for (int i = 0; i < side * side; ++i) {
          window[i] = norm.activate(read(side * row + i / 2, side * column + i % 2) - norm.mean);
        }
        if constexpr (pool != Pool::none) window[0] = pool_window(pool, window);
        store_first(target.at(row, column) + channel, window[0], lanes);
      });
    });
  });
}

void NormalisedMap::write(const Patch& patch, View target) const { apply(patch, y_under(patch), target); }

void NormalisedMap::list(const Patch& patch, Prefetcher& upcoming) const {
  Map(op_.shape, op_.y).list(unpooled(patch, op_.pool), upcoming);
}

void NormalisedMap::add_gradient(const Patch& patch, View gradient, ChannelSums& sums, int part) const {
  const View y = y_under(patch);
  with_pool(op_.pool, [&](auto pool) {
    for_each_vector(patch.channels, [&](int64_t channel, int lanes) {
      constexpr int side = kSide<pool>;
      const Channels norm = channels_at(patch.first_channel + channel, lanes);
      const Reader read_y(y, side * patch.rows, channel, lanes);
      const Reader read_gradient(gradient, patch.rows, channel, lanes);
      Vec plain[side]{}, weighted[side]{};
      for_each_pixel(patch, [&](int64_t row, int64_t column) {
        Vec centred[4], shares[4];
        norm.backward<pool>(read_y, row, column, read_gradient(row, column), centred, shares);
        DCF_UNROLL
        for (int i = 0; i < side * side; ++i) {
          plain[i % 2] += shares[i];
          weighted[i % 2] += shares[i] * centred[i];
        }
      });
      if constexpr (side == 2) plain[0] += plain[1], weighted[0] += weighted[1];
      sums.add(part, 0, patch.first_channel + channel, widen(plain[0]));
      sums.add(part, 1, patch.first_channel + channel, widen(weighted[0]));
    });
  });
}

void NormalisedMap::finish(const ChannelSums& sums, float* grad_weight, float* grad_bias) const {
  for (int64_t channel = 0; channel < op_.shape.channels; ++channel) {
    grad_bias[channel] = static_cast<float>(sums.total(0, channel));
    grad_weight[channel] = static_cast<float>(sums.total(1, channel) * op_.norm.inverse_std(channel));
  }
}

NormalisedGradient::NormalisedGradient(const BnReluPool& op, const BnReluPoolGradients& gradients)
    : forward_(op),
      grad_out_(op.shape.pooled(op.pool), gradients.grad_out),
      slope_(op.shape.channels),
      offset_(op.shape.channels) {
  if (!gradients.batch_statistics) return;
  for (int64_t channel = 0; channel < op.shape.channels; ++channel) {
    const MomentGradient moments(op.norm, channel, gradients.grad_weight[channel],
                                 gradients.grad_bias[channel], op.shape.pixels());
    slope_[channel] = moments.slope;
    offset_[channel] = moments.offset;
  }
}

void NormalisedGradient::write(const Patch& patch, View target) const {
  const BnReluPool& op = forward_.op_;
  const Patch outputs = pooled(patch, op.pool);
  const View y = Map(op.shape, op.y).view(patch), gradient = grad_out_.view(outputs);
  with_pool(op.pool, [&](auto pool) {
    for_each_vector(patch.channels, [&, target](int64_t channel, int lanes) {
      constexpr int side = kSide<pool>;
      const int64_t first = patch.first_channel + channel;
      const NormalisedMap::Channels norm = forward_.channels_at(first, lanes);
      const Vec slope = load_first(&slope_[first], lanes), offset = load_first(&offset_[first], lanes);
      const Reader read_y(y, patch.rows, channel, lanes),
          read_gradient(gradient, outputs.rows, channel, lanes);
      const auto put = [&](int64_t row, int64_t column, Vec centred, Vec share) {
        store_first(target.at(row, column) + channel, norm.scale * share + (slope * centred + offset), lanes);
      };
      for_each_pixel(outputs, [&](int64_t row, int64_t column) {
        Vec centred[4], shares[4];
        norm.backward<pool>(read_y, row, column, read_gradient(row, column), centred, shares);
        DCF_UNROLL
        for (int i = 0; i < side * side; ++i) {
          put(side * row + i / 2, side * column + i % 2, centred[i], shares[i]);
        }
      });
      // Pooling drops an odd last row or column, but they are part of the statistics.
      for (int64_t row = 0; row < patch.rows; ++row) {
        const int64_t dropped = row < side * outputs.rows ? side * outputs.columns : 0;
        for (int64_t column = dropped; column < patch.columns; ++column) {
          put(row, column, read_y(row, column) - norm.mean, Vec{});
        }
      }
    });
  });
}

void NormalisedGradient::list(const Patch& patch, Prefetcher& upcoming) const {
  const BnReluPool& op = forward_.op_;
  Map(op.shape, op.y).list(patch, upcoming);
  grad_out_.list(pooled(patch, op.pool), upcoming);
}

void bn_statistics(const MapShape& shape, DType, const void* y, const Statistics& statistics, const Queue&) {
  const int parts = map_parts(shape);
  const Map map(shape, y);
  Moments moments(shape, parts);
  for_each_patch(shape, parts,
                 [&](int part, const Patch& patch) { moments.add(patch, map.view(patch), part); });
  moments.record(statistics);
}

void bn_relu_pool_forward(const BnReluPool& op, const void* residual, void* out, const Queue&) {
  const Map target(op.shape.pooled(op.pool), out), added(op.shape, residual);
  if (!residual) return write_map(NormalisedMap(op), target);
  BnReluPool linear = op;
  linear.relu = false;
  const NormalisedMap normalised(linear);
  for_each_patch(op.shape, map_parts(op.shape), [&](int, const Patch& patch) {
    const View view = target.view(patch);
    normalised.write(patch, view);
    combine_maps(patch, view, added.view(patch), view,
                 [&](Vec a, Vec b) { return op.relu ? relu(a + b) : a + b; });
  });
}

void bn_relu_pool_backward(const BnReluPool& op, const BnReluPoolGradients& gradients, const Queue& queue) {
  const Map grad_out(op.shape.pooled(op.pool), gradients.grad_out);
  if (gradients.out) {
    const Map out(op.shape, gradients.out), grad_residual(op.shape, gradients.grad_residual);
    for_each_patch(op.shape, map_parts(op.shape), [&](int, const Patch& patch) {
      combine_maps(
          patch, out.view(patch), grad_out.view(patch), grad_residual.view(patch),
          [&](Vec value, Vec gradient) { return op.relu ? relu_gradient(value, gradient) : gradient; });
    });
    // The residual's gradient is also the one at batch norm's output.
    BnReluPool linear = op;
    linear.relu = false;
    BnReluPoolGradients rest = gradients;
    rest.grad_out = gradients.grad_residual;
    rest.out = nullptr;
    return bn_relu_pool_backward(linear, rest, queue);
  }
  const NormalisedMap normalised(op);
  normalised.finish(gradient_sums(normalised, grad_out), gradients.grad_weight, gradients.grad_bias);
  write_map(NormalisedGradient(op, gradients), Map(op.shape, gradients.grad_y));
}

}  // namespace dcf
