#include "cpu/bn_activation.h"

#include "cpu/vector_math.h"

namespace dcf {

Pieces::Pieces(const MapShape& shape, int64_t most) : shape(shape) {
  constexpr int64_t kStep = 6;  // the rows of a matrix product's tile
  const int64_t pixels = shape.height * shape.width;
  size = round_up(ceil_div(pixels, ceil_div(pixels, most)), kStep);
  pieces = ceil_div(pixels, size);
}

void Pieces::for_each(int parts, const std::function<void(int, int64_t, int64_t, const Run&)>& body,
                      bool whole_images) const {
  const int64_t pixels = shape.height * shape.width, unit = whole_images ? pieces : 1;
  parallel_for(count() / unit, parts, [&](int part, int64_t begin, int64_t end) {
    for (int64_t index = begin * unit; index < end * unit; ++index) {
      const int64_t image = index / pieces, first = index % pieces * size;
      body(part, index, image * pixels + first,
           Run{image, std::min(size, pixels - first), 0, shape.channels});
    }
  });
}

Activator::Activator(const Finish& finish, int64_t channels, const float* gate)
    : finish_(finish), channels_(channels), gate_(gate) {
  constants_.assign(ceil_div(channels, kLanes), {Vec{}, broadcast(1), Vec{}});
  if (!finish.norm) return;
  const Normalisation& norm = *finish.norm;
  for_each_vector(channels, [&](int64_t channel, int lanes) {
    const Vec inverse_std = 1.0f / Math<Vec>::sqrt(load_first(norm.variance + channel, lanes) + norm.eps);
    constants_[channel / kLanes] = {load_first(norm.mean + channel, lanes),
                                    load_first(norm.weight + channel, lanes) * inverse_std,
                                    load_first(norm.bias + channel, lanes)};
  });
}

void Activator::apply(const Run& run, const Pixels& y, const Pixels& target, const Pixels& residual,
                      float* sums) const {
  const Constants* constants = &constants_[run.first_channel / kLanes];
  const float leak = finish_.activation.leak;
  const auto pass = [&](auto curve, auto has_extras) __attribute__((noinline)) {
    const Pixels from = y.local(), to = target.local(), added = residual.local();
    const float slope = leak;
    for_each_column(run, [&](int64_t vector, int lanes, int64_t begin, int64_t end) {
      const Constants norm = constants[vector];
      const Vec gate = has_extras ? gate_of(run, vector, lanes) : Vec{};
      Vec sum{};
      Lookahead upcoming(from, channels_, begin, vector);
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        upcoming.fetch();
        Vec value = (load_first(from.at(pixel, vector), lanes) - norm.mean) * norm.scale + norm.bias;
        if (has_extras && added.data) value += load_first(added.at(pixel, vector), lanes);
        value = activated(curve, slope, value).value;
        if (has_extras) value *= gate, sum += value;
        store_first(to.at(pixel, vector), value, lanes);
      }
      if (has_extras && sums) store(sums + vector * kLanes, load(sums + vector * kLanes) + sum);
    });
  };
  with_curve(finish_.activation.curve, [&](auto curve) {
    if (gate_ || residual.data || sums) return pass(curve, std::true_type{});
    pass(curve, std::false_type{});
  });
}

void Activator::apply_with_slopes(const Run& run, const Pixels& y, const Pixels& target, const Pixels& slopes,
                                  const Pixels& ungated) const {
  const Constants* constants = &constants_[run.first_channel / kLanes];
  with_curve(finish_.activation.curve, [&](auto curve) {
    const Pixels from = y.local(), to = target.local(), to_slopes = slopes.local(),
                 to_ungated = ungated.local();
    const float leak = finish_.activation.leak;
    for_each_column(run, [&](int64_t vector, int lanes, int64_t begin, int64_t end) {
      const Constants norm = constants[vector];
      const Vec gate = gate_of(run, vector, lanes);
      Lookahead upcoming(from, channels_, begin, vector);
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        upcoming.fetch();
        const Vec centred = load_first(from.at(pixel, vector), lanes) - norm.mean;
        const auto [value, slope] = activated(curve, leak, centred * norm.scale + norm.bias);
        store(to.at(pixel, vector), value * gate);
        store(to_slopes.at(pixel, vector), slope);
        if (to_ungated.data) store(to_ungated.at(pixel, vector), value);
      }
    });
  });
}

void Activator::pass_gradient(const Run& run, const Pixels& y, const Pixels& slopes, const Pixels& gradient,
                              const Pixels& onto, const Pixels& target, ChannelSums& sums, int part) const {
  const int64_t pixels = run.pixels;
  const Pixels from = y.local(), from_slopes = slopes.local(), given = gradient.local(), added = onto.local(),
               to = target.local();
  for_each_vector(run.channels, [&](int64_t channel, int lanes) {
    const int64_t vector = channel / kLanes;
    const Constants norm = constants_[run.first_channel / kLanes + vector];
    const Vec gate = gate_of(run, vector, lanes);
    Vec plain{}, weighted{};
    Lookahead upcoming(added, channels_, 0, vector, pixels),
        upcoming_target(to, channels_, 0, vector, pixels);
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const Vec share =
          load_first(given.at(pixel, vector), lanes) * gate * load(from_slopes.at(pixel, vector));
      plain += share;
      weighted += share * (load_first(from.at(pixel, vector), lanes) - norm.mean);
      Vec value = share * norm.scale;
      if (added.data) {
        upcoming.fetch(), upcoming_target.fetch();
        value += load_first(added.at(pixel, vector), lanes);
      }
      store_first(to.at(pixel, vector), value, lanes);
    }
    sums.add(part, 0, run.first_channel + channel, widen(plain));
    sums.add(part, 1, run.first_channel + channel, widen(weighted));
  });
}

void Activator::record(const ChannelSums& sums, const NormalisationGradients& gradients) const {
  if (!finish_.norm || !gradients.mean) return;
  for (int64_t channel = 0; channel < channels_; ++channel) {
    const double inverse_std = finish_.norm->inverse_std(channel);
    const double scale = finish_.norm->weight[channel] * inverse_std;
    const double plain = sums.total(0, channel), weighted = sums.total(1, channel) * inverse_std;
    gradients.mean[channel] = static_cast<float>(-scale * plain);
    gradients.variance[channel] = static_cast<float>(-0.5 * scale * inverse_std * weighted);
    gradients.weight[channel] = static_cast<float>(weighted);
    gradients.bias[channel] = static_cast<float>(plain);
  }
}

void bn_activation(const BnActivation& op, const void* grad_out, void* out, const Queue&) {
  const int64_t channels = op.shape.channels, row = padded(channels);
  const Activator activator({op.norm, op.activation}, channels);
  const Pixels y(op.y, channels), gradient(grad_out, channels), target(out, channels);
  const Pieces pieces(op.shape, grad_out ? 12 : 96);
  const int parts = map_parts(op.shape);
  Workspace memory(parts, grad_out ? (pieces.size + 1) * row : 0);
  pieces.for_each(parts, [&](int part, int64_t, int64_t first, const Run& run) {
    if (!grad_out) return activator.apply(run, y.from(first), target.from(first));
    const Pixels unused(memory[part], 0), slopes(memory[part] + row, row);
    const Pixels from = gradient.from(first), to = target.from(first);
    activator.apply_with_slopes(run, y.from(first), unused, slopes);
    for_each_column(run, [&](int64_t vector, int lanes, int64_t begin, int64_t end) {
      Lookahead upcoming(from, channels, begin, vector), upcoming_target(to, channels, begin, vector);
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        upcoming.fetch(), upcoming_target.fetch();
        const Vec value = load_first(from.at(pixel, vector), lanes) * load(slopes.at(pixel, vector));
        store_first(to.at(pixel, vector), value, lanes);
      }
    });
  });
}

}  // namespace dcf
