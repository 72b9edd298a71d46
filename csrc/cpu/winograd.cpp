#include "cpu/winograd.h"

#include "cpu/bn_relu_pool.h"
#include "cpu/first_layer.h"
#include "cpu/winograd_pass.h"

namespace dcf {
namespace {

void copy(const Patch& area, View source, View target) {
  const Patch patch = area;
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t column = 0; column < patch.columns; ++column) {
      const float* from = source.at(row, column);
      float* to = target.at(row, column);
      int64_t channel = 0;
      for (; channel + kStrip <= patch.channels; channel += kStrip) {
        DCF_UNROLL
        for (int lane = 0; lane < kStrip; lane += kLanes)
          store(to + channel + lane, load(from + channel + lane));
      }
      for_each_vector(patch.channels - channel, [&](int64_t i, int lanes) {
        store_first(to + channel + i, load_first(from + channel + i, lanes), lanes);
      });
    }
  }
}

class StoredMap final : public Source {
 public:
  StoredMap(const MapShape& shape, const float* data, Pool pool = Pool::none)
      : map_(shape.pooled(pool), data), pool_(pool) {}

  void write(const Patch& patch, View target) const override { copy(patch, view(patch), target); }
  void list(const Patch& patch, Prefetcher& upcoming) const override {
    map_.list(pooled(patch, pool_), upcoming);
  }
  View view(const Patch& patch) const { return map_.view(pooled(patch, pool_)); }

 private:
  Map map_;
  Pool pool_;
};

// Calls body(source) with the convolution's input.
template <class Body>
void with_input(const WinogradConvolution& conv, const Queue& queue, const Body& body) {
  if (const auto* unit = std::get_if<BnReluPool>(&conv.input)) return body(NormalisedMap(*unit));
  if (const auto* layer = std::get_if<FirstLayer>(&conv.input)) return body(FirstLayerMap(*layer, queue));
  const PlainInput& plain = std::get<PlainInput>(conv.input);
  body(StoredMap(plain.shape, plain.x));
}

Filters filters_of(const WinogradConvolution& conv) {
  const int64_t taps = conv.size * conv.size;
  const bool is_last = conv.are_filters_channels_last;
  return {const_cast<float*>(conv.filters),
          conv.size,
          conv.in_channels,
          conv.shape.channels,
          is_last ? 1 : taps,
          conv.in_channels * taps,
          is_last ? conv.in_channels : 1,
          false};
}

}  // namespace

void winograd_forward(const WinogradConvolution& conv, float* y, const Statistics* statistics,
                      const Queue& queue) {
  const WinogradPlan plan(conv.shape, filters_of(conv));
  const StoredMap target(conv.shape, y);
  Moments moments(conv.shape, plan.parts());
  const auto take = [&](const Patch& patch, View values, int part) {
    copy(patch, values, target.view(patch));
    if (statistics) moments.add(patch, values, part);
  };
  with_input(conv, queue, [&](const Source& input) { run(plan, {input, take, &target}, queue); });
  if (statistics) moments.record(*statistics);
}

void winograd_inference(const WinogradConvolution& conv, const BnReluPool& unit, float* out,
                        const Queue& queue) {
  const WinogradPlan plan(conv.shape, filters_of(conv));
  const StoredMap target(conv.shape, out, unit.pool);
  const NormalisedMap normalised(unit);
  const auto take = [&](const Patch& patch, View values, int) {
    normalised.apply(pooled(patch, unit.pool), values, target.view(patch));
  };
  with_input(conv, queue, [&](const Source& input) { run(plan, {input, take, &target}, queue); });
}

void winograd_backward(const WinogradConvolution& conv, const BnReluPool& unit,
                       const BnReluPoolGradients& given, bool are_known, const WinogradGradients& gradients,
                       const Queue& queue) {
  if (!are_known) {
    const NormalisedMap output(unit);
    output.finish(gradient_sums(output, Map(unit.shape.pooled(unit.pool), given.grad_out)), given.grad_weight,
                  given.grad_bias);
  }
  const MapShape shape{conv.shape.batch, conv.shape.height, conv.shape.width, conv.in_channels};
  const WinogradPlan plan(shape, filters_of(conv).transposed());
  const NormalisedGradient grad_y(unit, given);
  const StoredMap grad_input(shape, gradients.grad_input);
  with_input(conv, queue, [&]<class Input>(const Input& input) {
    WinogradPass pass{grad_y, nullptr, gradients.grad_input ? &grad_input : nullptr, &input,
                      gradients.grad_filters};
    const auto keep = [&](const Patch& patch, View values, int) {
      if (gradients.grad_input) copy(patch, values, grad_input.view(patch));
    };
    if constexpr (std::is_same_v<Input, StoredMap>) {
      if (gradients.grad_input) pass.take = keep;
      if (pass.take || pass.grad_filters) run(plan, pass, queue);
    } else {
      ChannelSums sums = input.new_sums(plan.parts());
      pass.take = [&](const Patch& patch, View values, int part) {
        keep(patch, values, part);
        input.add_gradient(patch, values, sums, part);
      };
      run(plan, pass, queue);
      if constexpr (std::is_same_v<Input, NormalisedMap>) {
        input.finish(sums, gradients.input_grad_weight, gradients.input_grad_bias);
      } else {
        input.finish(sums, {nullptr, gradients.input_grad_filters, gradients.input_grad_weight,
                            gradients.input_grad_bias, nullptr});
      }
    }
  });
}

}  // namespace dcf
