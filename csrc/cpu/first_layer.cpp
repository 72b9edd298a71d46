#include "cpu/first_layer.h"

namespace dcf {
namespace {

constexpr int kMostTaps = 4 * 5 * 5;

DCF_INLINE int lanes_from(int64_t channel, int64_t channels) {
  return static_cast<int>(std::clamp<int64_t>(channels - channel, 0, kLanes));
}

// Calls body(strip, vectors) for each strip of `channels`. A narrow one does not pay for a whole strip.
template <class Body>
DCF_INLINE void for_each_strip(int64_t channels, const Body& body) {
  for (int64_t strip = 0; strip < channels; strip += kStrip) {
    if (channels - strip <= kLanes) {
      body(strip, std::integral_constant<int, 1>{});
    } else if (channels - strip <= 2 * kLanes) {
      body(strip, std::integral_constant<int, 2>{});
    } else {
      body(strip, std::integral_constant<int, kStripVectors>{});
    }
  }
}

constexpr int64_t kGradientPixels = 64;  // of the convolution at a time, so that their gradients stay in L1

// The sums of g p over a patch, for the `size` taps of one row of the filter.
template <int size, int vectors>
DCF_INLINE void add_tap_row(const float* x, int64_t pitch, const Patch& patch, View shares, ChannelSums& sums,
                            int part, int first_tap) {
  Vec totals[size][vectors]{};
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t column = 0; column < patch.columns; ++column) {
      DCF_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const Vec share = load(shares.at(row, column) + v * kLanes);
        DCF_UNROLL
        for (int tap = 0; tap < size; ++tap) totals[tap][v] += share * x[row * pitch + column + tap];
      }
    }
  }
  DCF_UNROLL
  for (int i = 0; i < size * vectors; ++i) {
    const int tap = i / vectors, v = i % vectors;
    sums.add(part, first_tap + tap, patch.first_channel + v * kLanes, widen(totals[tap][v]));
  }
}

PaddedInput centred_input(const FirstLayer& op, const Queue& queue) {
  float centres[4]{};
  for (int channel = 0; channel < op.conv.in_channels; ++channel)
    centres[channel] = input_centre(op, channel);
  return {op.conv, centres, queue};
}

}  // namespace

PaddedInput::PaddedInput(const FirstConvolution& conv, const float (&centres)[4], const Queue& queue) {
  const int size = conv.size, margin = size / 2;
  const int64_t height = conv.shape.height, width = conv.shape.width, rows = height + 2 * margin;
  // Pixels are convolved four at a time, so the last group may start up to three columns from the end.
  pitch = round_up(width, 4) + 2 * margin;
  image_size_ = conv.in_channels * rows * pitch;
  data_ = queue.scratch<float>(conv.shape.batch * image_size_ + 4);
  std::fill_n(data_ + conv.shape.batch * image_size_, 4, 0.0f);
  for (int tap = 0; tap < conv.taps(); ++tap) {
    tap_offsets.push_back((tap / (size * size) * rows + tap / size % size) * pitch + tap % size);
  }
  const int64_t planes = conv.shape.batch * conv.in_channels;
  parallel_for(planes, part_count(planes, (1 << 16) / (rows * pitch)), [&](int, int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const float centre = centres[plane % conv.in_channels];
      std::fill_n(data_ + plane * rows * pitch, rows * pitch, -centre);
      for (int64_t row = 0; row < height; ++row) {
        const float* source = conv.x + (plane * height + row) * width;
        float* target = data_ + (plane * rows + row + margin) * pitch + margin;
        for (int64_t column = 0; column < width; ++column) target[column] = source[column] - centre;
      }
    }
  });
}

FirstLayerMap::FirstLayerMap(const FirstLayer& op, const Queue& queue)
    : op_(op),
      input_(centred_input(op, queue)),
      padded_channels_(round_up(op.conv.shape.channels, kChannelBlock)),
      filters_(queue.scratch<float>((op.conv.taps() + 1) * padded_channels_)) {
  const int taps = op.conv.taps();
  std::fill_n(filters_, (taps + 1) * padded_channels_, 0.0f);
  for (int64_t channel = 0; channel < op.conv.shape.channels; ++channel) {
    const float scale = op.norm.scale(channel);
    for (int tap = 0; tap < taps; ++tap) {
      filters_[tap * padded_channels_ + channel] = scale * op.conv.filters[channel * taps + tap];
    }
    filters_[taps * padded_channels_ + channel] = scale * centred_offset(op, channel) + op.norm.bias[channel];
  }
}

// Batch norm's output for a strip of channels at four pixels: a pooling window, or else four in a row.
template <Pool pool, int vectors>
DCF_INLINE void FirstLayerMap::convolve(const float* x, int64_t channel, Vec (&values)[vectors][4]) const {
  const int64_t second_pair = pool == Pool::none ? 2 : input_.pitch;
  const float* filter = filters_ + channel;
  const float* shift = filter + input_.tap_offsets.size() * padded_channels_;
  DCF_UNROLL
  for (int i = 0; i < 4 * vectors; ++i) values[i / 4][i % 4] = load(shift + i / 4 * kLanes);
  const int64_t* offset = input_.tap_offsets.data();
  do {
    const float* tap = x + *offset++;
    DCF_UNROLL
    for (int i = 0; i < 4 * vectors; ++i) {
      values[i / 4][i % 4] += load(filter + i / 4 * kLanes) * tap[i % 4 / 2 * second_pair + i % 2];
    }
    filter += padded_channels_;
  } while (filter != shift);
}

template <Pool pool, int vectors>
void FirstLayerMap::write_strip(const Patch patch, const View target, int64_t strip) const {
  constexpr int side = pool == Pool::none ? 1 : 2, step = pool == Pool::none ? 4 : 1;
  for (int64_t row = 0; row < patch.rows; ++row) {
    const float* x = input_.at(patch.image, side * (patch.top + row), side * patch.left);
    for (int64_t column = 0; column < patch.columns; column += step) {
      Vec values[vectors][4];
      convolve<pool>(x + side * column, patch.first_channel + strip, values);
      DCF_UNROLL
      for (int v = 0; v < vectors; ++v) {
        DCF_UNROLL
        for (Vec& value : values[v]) value = relu(value);
        if constexpr (pool != Pool::none) values[v][0] = pool_window(pool, values[v]);
      }
      DCF_UNROLL
      for (int i = 0; i < step; ++i) {
        if (column + i == patch.columns) break;
        DCF_UNROLL
        for (int v = 0; v < vectors; ++v) {
          const int64_t channel = strip + v * kLanes;
          if (channel >= patch.channels) break;
          target.put(target.at(row, column + i) + channel, values[v][i], lanes_from(channel, patch.channels));
        }
      }
    }
  }
}

void FirstLayerMap::write(const Patch& patch, View target) const {
  with_pool(op_.pool, [&](auto pool) {
    for_each_strip(patch.channels,
                   [&](int64_t strip, auto vectors) { write_strip<pool, vectors>(patch, target, strip); });
  });
}

// Calls body(row, column, vector, batch norm's output, the gradient there) for each pixel under the patch.
template <Pool pool, int vectors, class Body>
DCF_INLINE void FirstLayerMap::for_each_share(const Patch& area, View gradient, int64_t strip,
                                              const Body& body) const {
  constexpr int side = pool == Pool::none ? 1 : 2, step = pool == Pool::none ? 4 : 1;
  const Patch patch = area;
  for (int64_t row = 0; row < patch.rows; ++row) {
    const float* x = input_.at(patch.image, side * (patch.top + row), side * patch.left);
    for (int64_t column = 0; column < patch.columns; column += step) {
      Vec values[vectors][4];
      convolve<pool>(x + side * column, patch.first_channel + strip, values);
      DCF_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const auto read = [&](int i) {
          const float* source = gradient.at(row, column + i) + strip + v * kLanes;
          __builtin_prefetch(source + gradient.row_stride, 0, 2);
          return load_first(source, lanes_from(strip + v * kLanes, patch.channels));
        };
        const Vec(&window)[4] = values[v];
        Vec shares[4];
        if constexpr (pool != Pool::none) unpool_gradient(pool, window, read(0), shares);
        DCF_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (pool != Pool::none) {
            body(2 * row + i / 2, 2 * column + i % 2, v, window[i], relu_gradient(window[i], shares[i]));
          } else if (column + i < patch.columns) {
            body(row, column + i, v, window[i], relu_gradient(window[i], read(i)));
          }
        }
      }
    }
  }
}

template <int vectors>
void FirstLayerMap::add_strip_gradient(const Patch& patch, View gradient, int64_t strip, ChannelSums& sums,
                                       int part) const {
  constexpr int width = vectors * kLanes;
  alignas(64) float buffer[kGradientPixels * width];
  Patch under = unpooled(patch, op_.pool);
  under.first_channel += strip;
  const View shares{buffer, under.columns * width, width};
  Vec totals[vectors]{};
  with_pool(op_.pool, [&](auto pool) __attribute__((always_inline)) {
    for_each_share<pool, vectors>(patch, gradient, strip,
                                  [&](int64_t row, int64_t column, int v, Vec, Vec share) {
                                    store(shares.at(row, column) + v * kLanes, share);
                                    totals[v] += share;
                                  });
  });
  const int taps = op_.conv.taps();
  DCF_UNROLL
  for (int v = 0; v < vectors; ++v) sums.add(part, taps, under.first_channel + v * kLanes, widen(totals[v]));
  for (int tap = 0; tap < taps; tap += op_.conv.size) {
    const float* x = input_.at(under.image, under.top, under.left) + input_.tap_offsets[tap];
    if (op_.conv.size == 3) add_tap_row<3, vectors>(x, input_.pitch, under, shares, sums, part, tap);
    if (op_.conv.size == 5) add_tap_row<5, vectors>(x, input_.pitch, under, shares, sums, part, tap);
  }
}

void FirstLayerMap::add_gradient(const Patch& patch, View gradient, ChannelSums& sums, int part) const {
  const int64_t outputs = op_.pool == Pool::none ? kGradientPixels : kGradientPixels / 4;
  const int64_t columns = std::min(patch.columns, outputs), rows = outputs / columns;
  for (int64_t top = 0; top < patch.rows; top += rows) {
    for (int64_t left = 0; left < patch.columns; left += columns) {
      const Patch piece{patch.image,
                        patch.top + top,
                        patch.left + left,
                        patch.first_channel,
                        std::min(rows, patch.rows - top),
                        std::min(columns, patch.columns - left),
                        patch.channels};
      const View piece_gradient{gradient.at(top, left), gradient.row_stride, gradient.pixel_stride};
      for_each_strip(patch.channels, [&](int64_t strip, auto vectors) {
        add_strip_gradient<vectors>(piece, piece_gradient, strip, sums, part);
      });
    }
  }
}

void FirstLayerMap::finish(const ChannelSums& sums, const FirstLayerGradients& gradients) const {
  for (int64_t channel = 0; channel < op_.conv.shape.channels; ++channel) {
    double totals[kMostTaps + 1];
    for (int kind = 0; kind <= op_.conv.taps(); ++kind) totals[kind] = sums.total(kind, channel);
    finish_gradients(op_, gradients, channel, totals);
  }
}

// The gradient of conv(x), for whole rows from an even one. Channels are padded.
void FirstLayerMap::write_conv_gradient(const Patch& patch, const FirstLayerGradients& gradients,
                                        View target) const {
  const MapShape& shape = op_.conv.shape;
  const Patch outputs = pooled(patch, op_.pool);
  const View gradient = Map(shape.pooled(op_.pool), gradients.grad_out).view(outputs);
  for (int64_t strip = 0; strip < patch.channels; strip += kStrip) {
    // The path through the statistics, as a function of batch norm's output rather than of its input.
    float scale[kStrip]{}, slope[kStrip]{}, offset[kStrip]{};
    for (int64_t i = 0, channel = strip; i < kStrip && channel < patch.channels; ++i, ++channel) {
      scale[i] = op_.norm.scale(channel);
      if (!op_.moments.values) continue;
      slope[i] = -gradients.grad_weight[channel] * op_.norm.inverse_std(channel) / shape.pixels();
      offset[i] =
          -scale[i] * gradients.grad_bias[channel] / shape.pixels() - slope[i] * op_.norm.bias[channel];
    }
    const auto put = [&](int64_t row, int64_t column, int v, Vec value, Vec share) {
      const int i = v * kLanes;
      store(target.at(row, column) + strip + i,
            load(scale + i) * share + load(slope + i) * value + load(offset + i));
    };
    with_pool(op_.pool,
              [&](auto pool) { for_each_share<pool, kStripVectors>(outputs, gradient, strip, put); });
    // Pooling drops an odd last row or column, but they are part of the statistics.
    const Patch covered = unpooled(outputs, op_.pool);
    for (int64_t row = 0; row < patch.rows; ++row) {
      for (int64_t column = row < covered.rows ? covered.columns : 0; column < patch.columns; ++column) {
        Vec values[kStripVectors][4];
        convolve<Pool::none>(input_.at(patch.image, patch.top + row, column), strip, values);
        for (int v = 0; v < kStripVectors; ++v) put(row, column, v, values[v][0], Vec{});
      }
    }
  }
}

void FirstLayerMap::write_input_gradient(const FirstLayerGradients& gradients, const Queue& queue) const {
  const FirstConvolution& conv = op_.conv;
  const int64_t height = conv.shape.height, width = conv.shape.width,
                channels = round_up(conv.shape.channels, kStrip);
  const int size = conv.size, margin = size / 2, taps = conv.taps();
  float* filters = queue.scratch<float>(taps * channels);
  for (int64_t i = 0; i < taps * channels; ++i) {
    filters[i] = i % channels < conv.shape.channels ? conv.filters[i % channels * taps + i / channels] : 0.0f;
  }
  // Each band of rows needs the convolution's gradient for two more above and below.
  constexpr int64_t kBand = 16, kHalo = 2, kGroup = 8;
  const int64_t row_size = (round_up(width, kGroup) + 2 * margin) * channels,
                size_of_band = (kBand + 2 * kHalo) * row_size;
  const int64_t bands = ceil_div(height, kBand);
  const int parts = part_count(conv.shape.batch * bands);
  float* buffers = queue.scratch<float>(parts * size_of_band);
  parallel_for(conv.shape.batch * bands, parts, [&](int part, int64_t begin, int64_t end) {
    const View band{buffers + part * size_of_band, row_size, channels};
    std::fill_n(band.data, size_of_band, 0.0f);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t image = index / bands, top = index % bands * kBand;
      const int64_t first = std::max<int64_t>(top - kHalo, 0), last = std::min(top + kBand + kHalo, height);
      write_conv_gradient({image, first, 0, 0, last - first, width, conv.shape.channels}, gradients,
                          {band.at(0, margin), row_size, channels});
      for (int plane = 0; plane < conv.in_channels; ++plane) {
        for (int64_t row = top; row < std::min(top + kBand, height); ++row) {
          float* target = gradients.grad_x + ((image * conv.in_channels + plane) * height + row) * width;
          for (int64_t column = 0; column < width; column += kGroup) {
            Vec totals[kGroup]{};
            for (int64_t from = std::max(row - margin, first); from < std::min(row + margin + 1, last);
                 ++from) {
              for (int across = 0; across < size; ++across) {
                const float* filter =
                    filters + ((plane * size + row + margin - from) * size + across) * channels;
                const float* source = band.at(from - first, column + 2 * margin - across);
                for (int64_t channel = 0; channel < channels; channel += kLanes) {
                  DCF_UNROLL
                  for (int i = 0; i < kGroup; ++i)
                    totals[i] += load(filter + channel) * load(source + i * channels + channel);
                }
              }
            }
            DCF_UNROLL
            for (int i = 0; i < kGroup; ++i) {
              if (column + i < width) target[column + i] = lane_sum(totals[i]);
            }
          }
        }
      }
    }
  });
}

void first_layer_forward(const FirstLayer& op, void* out, const Queue& queue) {
  write_map(FirstLayerMap(op, queue), Map(op.conv.shape.pooled(op.pool), out));
}

void first_layer_backward(const FirstLayer& op, const FirstLayerGradients& gradients, const Queue& queue) {
  const FirstLayerMap layer(op, queue);
  layer.finish(gradient_sums(layer, Map(op.conv.shape.pooled(op.pool), gradients.grad_out)), gradients);
  if (gradients.grad_x) layer.write_input_gradient(gradients, queue);
}

}  // namespace dcf
