#include "cpu/conv_matmul.h"

#include <vector>

#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace dcf {
namespace {

int64_t count_taps(const ConvMatmul& op) { return op.down.size * op.across.size; }

bool is_pixelwise(const ConvMatmul& op) {
  const auto keeps = [](const ConvMatmul::Axis& axis) {
    return axis.size == 1 && axis.stride == 1 && !axis.padding;
  };
  return keeps(op.down) && keeps(op.across);
}

// The output pixels whose tap lies inside the input, and the input pixels there.
class Pairs {
 public:
  Pairs(const ConvMatmul& op, int64_t tap) : op_(op), count_(op.output.pixels()) {
    if (is_pixelwise(op)) return;
    inputs_.reserve(count_), outputs_.reserve(count_);
    for (int64_t image = 0; image < op.output.batch; ++image) {
      for (int64_t row = 0; row < op.output.height; ++row) {
        const int64_t top = row * op.down.stride - op.down.padding + tap / op.across.size;
        if (top < 0 || top >= op.input.height) continue;
        for (int64_t column = 0; column < op.output.width; ++column) {
          const int64_t left = column * op.across.stride - op.across.padding + tap % op.across.size;
          if (left < 0 || left >= op.input.width) continue;
          inputs_.push_back((image * op.input.height + top) * op.input.width + left);
          outputs_.push_back((image * op.output.height + row) * op.output.width + column);
        }
      }
    }
    count_ = inputs_.size();
  }

  int64_t count() const { return count_; }
  Matrix inputs(const float* map) const { return {map, op_.input.channels, picks(inputs_)}; }
  Matrix outputs(const float* map) const { return {map, op_.output.channels, picks(outputs_)}; }

 private:
  static const int64_t* picks(const std::vector<int64_t>& list) {
    return list.empty() ? nullptr : list.data();
  }

  const ConvMatmul& op_;
  int64_t count_;
  std::vector<int64_t> inputs_, outputs_;
};

Matrix filters_at(const ConvMatmul& op, const float* filters, int64_t tap) {
  return {filters + tap * op.input.channels, count_taps(op) * op.input.channels};
}

void clear(float* values, int64_t count) {
  parallel_for(count, part_count(count, 1 << 16),
               [&](int, int64_t begin, int64_t end) { std::fill(values + begin, values + end, 0.0f); });
}

}  // namespace

void conv_matmul_forward(const ConvMatmul& op, float* y, const Queue& queue) {
  const Multiplier multiply(queue);
  for (int64_t tap = 0; tap < count_taps(op); ++tap) {
    const Pairs pairs(op, tap);
    const bool starts = tap == 0 && pairs.count() == op.output.pixels();
    if (tap == 0 && !starts) clear(y, op.output.pixels() * op.output.channels);
    if (!pairs.count()) continue;
    multiply({pairs.inputs(op.x), filters_at(op, op.filters, tap).transposed(), pairs.outputs(y),
              pairs.count(), op.input.channels, op.output.channels, !starts});
  }
}

void conv_matmul_backward(const ConvMatmul& op, const float* grad_y, float* grad_x, float* grad_filters,
                          const Queue& queue) {
  const Multiplier multiply(queue);
  const int64_t inputs = op.input.channels, outputs = op.output.channels;
  const bool adds = !is_pixelwise(op);
  if (grad_x && adds) clear(grad_x, op.input.pixels() * inputs);
  for (int64_t tap = 0; tap < count_taps(op); ++tap) {
    const Pairs pairs(op, tap);
    const Matrix given = pairs.outputs(grad_y);
    if (grad_x && pairs.count())
      multiply({given, filters_at(op, op.filters, tap), pairs.inputs(grad_x), pairs.count(), outputs, inputs,
                adds});
    if (!grad_filters) continue;
    const Matrix result = filters_at(op, grad_filters, tap);
    if (pairs.count())
      multiply({given.transposed(), pairs.inputs(op.x), result, outputs, pairs.count(), inputs});
    for (int64_t row = 0; row < outputs && !pairs.count(); ++row) std::fill_n(result.row(row), inputs, 0.0f);
  }
}

}  // namespace dcf
