#include "cpu/bn_relu_pool.h"

#include <limits>

namespace dcf {
namespace {

constexpr int kMostChannels = 512;  // whose running sums are kept at once

// Up to four pixels that share each load of the per-channel constants: a pooling window, or some of a row.
template <Pool pool, int count>
struct Group {
  static constexpr Pool kPool = pool;
  static constexpr int kCount = count;
  int64_t row, column;  // after pooling

  DCF_INLINE float* input(View map, int i) const {
    return pool == Pool::none ? map.at(row, column + i) : map.at(2 * row + i / 2, 2 * column + i % 2);
  }
  DCF_INLINE float* output(View map, int i = 0) const { return map.at(row, column + i); }
};

// Calls body(group, channel, lanes) nearly in the order of memory, which doubles the speed on large maps.
template <Pool pool, class Body>
DCF_INLINE void for_each_group(int64_t rows, int64_t columns, int64_t channels, const Body body) {
  const auto visit = [&](auto group) __attribute__((always_inline)) {
    int64_t channel = 0;
    for (; channel + kLanes <= channels; channel += kLanes) body(group, channel, kLanes);
    if (channel < channels) body(group, channel, channels - channel);
  };
  for (int64_t row = 0; row < rows; ++row) {
    int64_t column = 0;
    if constexpr (pool == Pool::none) {
      // Taking four wide pixels in turn would defeat the processor's prefetcher.
      for (; channels <= kChannelBlock && column + 4 <= columns; column += 4)
        visit(Group<pool, 4>{row, column});
    }
    for (; column < columns; ++column) visit(Group<pool, pool == Pool::none ? 1 : 4>{row, column});
  }
}

// Calls body(first, count) for ranges of at most kMostChannels.
template <class Body>
DCF_INLINE void for_each_range(int64_t channels, const Body& body) {
  for (int64_t first = 0; first < channels; first += kMostChannels) {
    body(first, std::min<int64_t>(kMostChannels, channels - first));
  }
}

DCF_INLINE View from_channel(View view, int64_t channel) {
  return {view.data + channel, view.row_stride, view.pixel_stride};
}

// For each pixel of the group: y - mean, and the activation before pooling.
template <class Group>
DCF_INLINE void activate(Group group, const ChannelConstants& norm, View y, int64_t channel, int lanes,
                         Vec (&centred)[4], Vec (&values)[4]) {
  DCF_UNROLL
  for (int i = 0; i < group.kCount; ++i) {
    centred[i] = load_first(group.input(y, i) + channel, lanes) - norm.mean;
    values[i] = centred[i] * norm.scale + norm.bias;
    values[i] = values[i] < norm.floor ? norm.floor : values[i];
  }
}

// For each pixel of the group: y - mean, and the gradient at batch norm's output.
template <class Group>
DCF_INLINE void share_gradient(Group group, const ChannelConstants& norm, View y, View gradient,
                               int64_t channel, int lanes, Vec (&centred)[4], Vec (&shares)[4]) {
  Vec values[4];
  activate(group, norm, y, channel, lanes, centred, values);
  if constexpr (group.kPool != Pool::none) {
    unpool_gradient(group.kPool, values, load_first(group.output(gradient) + channel, lanes), shares);
  }
  DCF_UNROLL
  for (int i = 0; i < group.kCount; ++i) {
    if constexpr (group.kPool == Pool::none)
      shares[i] = load_first(group.output(gradient, i) + channel, lanes);
    shares[i] = values[i] <= norm.floor ? Vec{} : shares[i];
  }
}

// target = combine(first, second), for a patch that has every channel.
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

// Sums are taken about the patch's first pixel, so that a large mean costs no precision.
void Moments::add(const Patch& patch, View all_values, int part) {
  for_each_range(patch.channels, [&](int64_t first, int64_t channels) {
    const View values = from_channel(all_values, first);
    Vec sums[kMostChannels / kLanes][2];
    std::fill_n(sums[0], 2 * ceil_div(channels, kLanes), Vec{});
    for_each_group<Pool::none>(
        patch.rows, patch.columns, channels, [&sums, values](auto group, size_t channel, int lanes) {
          const Vec pivot = load_first(values.data + channel, lanes);
          auto [sum, squares] = sums[channel / kLanes];
          DCF_UNROLL
          for (int i = 0; i < group.kCount; ++i) {
            const Vec offset = load_first(group.input(values, i) + channel, lanes) - pivot;
            sum += offset;
            squares += offset * offset;
          }
          sums[channel / kLanes][0] = sum, sums[channel / kLanes][1] = squares;
        });
    for_each_vector(channels, [&](int64_t channel, int lanes) {
      const DoubleVec pivot = widen(load_first(values.data + channel, lanes)),
                      sum = widen(sums[channel / kLanes][0]);
      const DoubleVec total = pivot * static_cast<double>(patch.rows * patch.columns) + sum;
      const int64_t index = patch.first_channel + first + channel;
      sums_.add(part, 0, index, total);
      sums_.add(part, 1, index, pivot * (total + sum) + widen(sums[channel / kLanes][1]));
    });
  });
}

void Moments::record(const Statistics& statistics) const {
  const double count = shape_.pixels();
  for (int64_t channel = 0; channel < shape_.channels; ++channel) {
    const double mean = sums_.total(0, channel) / count;
    statistics.record(channel, mean, sums_.total(1, channel) / count - mean * mean, count);
  }
}

NormalisedMap::NormalisedMap(const BnReluPool& op)
    : op_(op), constants_(ceil_div(op.shape.channels, kLanes)) {
  for (int64_t channel = 0; channel < op.shape.channels; ++channel) {
    ChannelConstants& constants = constants_[channel / kLanes];
    const int lane = channel % kLanes;
    constants.mean[lane] = op.norm.mean[channel];
    constants.scale[lane] = op.norm.scale(channel);
    constants.bias[lane] = op.norm.bias[channel];
    constants.floor[lane] = op.relu ? 0.0f : -std::numeric_limits<float>::infinity();
  }
}

void NormalisedMap::apply(const Patch& patch, View y, View target) const {
  const ChannelConstants* constants = &constants_[patch.first_channel / kLanes];
  with_pool(op_.pool, [&](auto pool) {
    for_each_group<pool>(patch.rows, patch.columns, patch.channels,
                         [=](auto group, size_t channel, int lanes) {
                           Vec centred[4], values[4];
                           activate(group, constants[channel / kLanes], y, channel, lanes, centred, values);
                           if constexpr (group.kPool != Pool::none)
                             values[0] = pool_window(group.kPool, values);
                           DCF_UNROLL
                           for (int i = 0; i < (group.kPool == Pool::none ? group.kCount : 1); ++i) {
                             target.put(group.output(target, i) + channel, values[i], lanes);
                           }
                         });
  });
}

void NormalisedMap::write(const Patch& patch, View target) const { apply(patch, y_under(patch), target); }

void NormalisedMap::list(const Patch& patch, Prefetcher& upcoming) const {
  Map(op_.shape, op_.y).list(unpooled(patch, op_.pool), upcoming);
}

void NormalisedMap::add_gradient(const Patch& patch, View all_gradients, ChannelSums& totals,
                                 int part) const {
  for_each_range(patch.channels, [&](int64_t first, int64_t channels) {
    const View y = from_channel(y_under(patch), first), gradient = from_channel(all_gradients, first);
    const ChannelConstants* constants = &constants_[(patch.first_channel + first) / kLanes];
    Vec sums[kMostChannels / kLanes][2];
    std::fill_n(sums[0], 2 * ceil_div(channels, kLanes), Vec{});
    with_pool(op_.pool, [&](auto pool) {
      for_each_group<pool>(
          patch.rows, patch.columns, channels, [=, &sums](auto group, size_t channel, int lanes) {
            Vec centred[4], shares[4];
            share_gradient(group, constants[channel / kLanes], y, gradient, channel, lanes, centred, shares);
            auto [plain, weighted] = sums[channel / kLanes];
            DCF_UNROLL
            for (int i = 0; i < group.kCount; ++i) plain += shares[i], weighted += shares[i] * centred[i];
            sums[channel / kLanes][0] = plain, sums[channel / kLanes][1] = weighted;
          });
    });
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      for (int kind : {0, 1})
        totals.add(part, kind, patch.first_channel + first + channel, widen(sums[channel / kLanes][kind]));
    }
  });
}

void NormalisedMap::finish(const ChannelSums& sums, float* grad_weight, float* grad_bias) const {
  for (int64_t channel = 0; channel < op_.shape.channels; ++channel) {
    grad_bias[channel] = static_cast<float>(sums.total(0, channel));
    grad_weight[channel] = static_cast<float>(sums.total(1, channel) * op_.norm.inverse_std(channel));
  }
}

NormalisedGradient::NormalisedGradient(const BnReluPool& op, const BnReluPoolGradients& gradients)
    : forward_(op), grad_out_(op.shape.pooled(op.pool), gradients.grad_out) {
  if (!gradients.batch_statistics) return;
  for (int64_t channel = 0; channel < op.shape.channels; ++channel) {
    const MomentGradient moments(op.norm, channel, gradients.grad_weight[channel],
                                 gradients.grad_bias[channel], op.shape.pixels());
    forward_.constants_[channel / kLanes].slope[channel % kLanes] = moments.slope;
    forward_.constants_[channel / kLanes].offset[channel % kLanes] = moments.offset;
  }
}

void NormalisedGradient::write(const Patch& patch, View target) const {
  const BnReluPool& op = forward_.op_;
  const Patch outputs = pooled(patch, op.pool), covered = unpooled(outputs, op.pool);
  const View y = Map(op.shape, op.y).view(patch), gradient = grad_out_.view(outputs);
  const ChannelConstants* constants = &forward_.constants_[patch.first_channel / kLanes];
  with_pool(op.pool, [&](auto pool) {
    for_each_group<pool>(
        outputs.rows, outputs.columns, patch.channels, [=](auto group, size_t channel, int lanes) {
          const ChannelConstants norm = constants[channel / kLanes];
          Vec centred[4], shares[4];
          share_gradient(group, norm, y, gradient, channel, lanes, centred, shares);
          DCF_UNROLL
          for (int i = 0; i < group.kCount; ++i) {
            const Vec value = norm.scale * shares[i] + (norm.slope * centred[i] + norm.offset);
            target.put(group.input(target, i) + channel, value, lanes);
          }
        });
  });
  // Pooling drops an odd last row or column, but they are part of the statistics.
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t column = row < covered.rows ? covered.columns : 0; column < patch.columns; ++column) {
      for_each_vector(patch.channels, [&](int64_t channel, int lanes) {
        const ChannelConstants& norm = constants[channel / kLanes];
        const Vec centred = load_first(y.at(row, column) + channel, lanes) - norm.mean;
        store_first(target.at(row, column) + channel, norm.slope * centred + norm.offset, lanes);
      });
    }
  }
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
    const auto [linear, rest] = before_residual(op, gradients);
    return bn_relu_pool_backward(linear, rest, queue);
  }
  const NormalisedMap normalised(op);
  normalised.finish(gradient_sums(normalised, grad_out), gradients.grad_weight, gradients.grad_bias);
  write_map(NormalisedGradient(op, gradients), Map(op.shape, gradients.grad_y));
}

}  // namespace dcf
