// A block runs all the steps of one clip in one direction, with the recurrent weights in its registers.
// Two neighbouring threads share a unit, and each takes every other packet of the vector it is multiplied by.
#include "common/gru.h"

#include "cuda/device.cuh"

namespace dcf {
namespace {

using Step = GruStep<float>;
constexpr int kStepsAhead = 4;  // a step is over sooner than a load from device memory

DCF_DEVICE float logistic(float value) { return 1.0f / (1.0f + expf(-value)); }

template <int Width>
struct UnitWeights {
  static constexpr int kPackets = Width / 8;
  float values[kGruGates][kPackets][4];

  static DCF_DEVICE int unit() { return threadIdx.x / 2; }
  static DCF_DEVICE int first(int packet) { return (2 * packet + threadIdx.x % 2) * 4; }

  DCF_DEVICE UnitWeights(const float* weights, int unit_stride, int vector_stride) {
    DCF_UNROLL
    for (int i = 0; i < kGruGates * kPackets * 4; ++i) {
      const int gate = i / 4 / kPackets, packet = i / 4 % kPackets;
      values[gate][packet][i % 4] =
          weights[gate * Width * Width + unit() * unit_stride + (first(packet) + i % 4) * vector_stride];
    }
  }

  // This thread's share of each gate's product. Gate g's vector starts at g * GateStride.
  template <int GateStride>
  DCF_DEVICE void multiply(const float* vectors, float (&sums)[kGruGates]) const {
    DCF_UNROLL
    for (int i = 0; i < kPackets * kGruGates; ++i) {
      const int gate = i % kGruGates, packet = i / kGruGates;
      const auto four = load_packet<4>(vectors + gate * GateStride + first(packet));
      DCF_UNROLL
      for (int j = 0; j < 4; ++j) sums[gate] = fmaf(values[gate][packet][j], four[j], sums[gate]);
    }
  }
};

template <int Width, int Count>
DCF_DEVICE void load_values(const float* row, float (&values)[Count]) {
  DCF_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = row[i * Width];
}

template <int Width, int Count>
DCF_DEVICE void store_values(float* row, const float (&values)[Count]) {
  DCF_UNROLL
  for (int i = 0; i < Count; ++i) row[i * Width] = values[i];
}

// A thread for each 32 bytes of the row.
DCF_DEVICE void prefetch_row(const float* rows, int64_t row, int size) {
  if (int(threadIdx.x) * 8 < size) prefetch_to_l2(rows + row * size + threadIdx.x * 8);
}

template <int Width>
__global__ __launch_bounds__(2 * Width, 1) void forward_kernel(Gru op, const float* inputs, const float* bias,
                                                               float* out, float* kept) {
  const int direction = blockIdx.x % op.directions, unit = UnitWeights<Width>::unit();
  const int row_step = op.row_step(direction);
  const UnitWeights<Width> weights(op.weights + direction * kGruGates * Width * Width, Width, 1);
  float* states = shared_memory<float>();  // two, used in turn
  float offsets[kGruGates], next[kGruGates], state = 0;
  int64_t row = op.first_row(blockIdx.x / op.directions, direction);
  load_values<Width>(bias + direction * kGruGates * Width + unit, offsets);
  load_values<Width>(inputs + row * kGruGates * Width + unit, next);
  states[threadIdx.x] = 0;
  for (int left = op.steps; left > 0; --left, row += row_step) {
    const float own[] = {next[0], next[1], next[2]};
    if (left > 1) load_values<Width>(inputs + (row + row_step) * kGruGates * Width + unit, next);
    if (left > kStepsAhead) prefetch_row(inputs, row + kStepsAhead * row_step, kGruGates * Width);
    __syncthreads();
    float sums[kGruGates] = {};
    weights.template multiply<0>(states + left % 2 * Width, sums);
    DCF_UNROLL
    for (int gate = 0; gate < kGruGates; ++gate) sums[gate] = warp_sum(sums[gate], 2) + offsets[gate];
    const float reset = logistic(own[0] + sums[0]);
    const Step step{reset, logistic(own[1] + sums[1]), tanhf(fmaf(reset, sums[2], own[2])), sums[2], state};
    state = step.after();
    if (threadIdx.x % 2 == 0) {
      states[(left + 1) % 2 * Width + unit] = out[row * Width + unit] = state;
    } else if (kept) {
      store_values<Width>(kept + row * Step::kValues * Width + unit,
                          {step.reset, step.update, step.candidate, step.recurrent, step.before});
    }
  }
}

template <int Width>
__global__ __launch_bounds__(2 * Width, 1) void backward_kernel(Gru op, const float* kept,
                                                                const float* grad_out, float* grad_inputs,
                                                                float* grad_states) {
  const int direction = blockIdx.x % op.directions, unit = UnitWeights<Width>::unit();
  const int row_step = -op.row_step(direction);
  const UnitWeights<Width> weights(op.weights + direction * kGruGates * Width * Width, 1, Width);
  int64_t row = op.first_row(blockIdx.x / op.directions, direction) - (op.steps - 1) * row_step;
  float next[Step::kValues], gradient = grad_out[row * Width + unit];
  load_values<Width>(kept + row * Step::kValues * Width + unit, next);
  for (int left = op.steps; left > 0; --left, row += row_step) {
    const Step step{next[0], next[1], next[2], next[3], next[4]};
    float* shared = shared_memory<float>() + left % 2 * kGruGates * Width;
    float of_input[kGruGates], of_state[kGruGates];
    step.gradients(gradient, of_input, of_state);
    if (threadIdx.x % 2 == 0) {
      store_values<Width>(shared + unit, of_state);
      store_values<Width>(grad_states + row * kGruGates * Width + unit, of_state);
    } else {
      store_values<Width>(grad_inputs + row * kGruGates * Width + unit, of_input);
    }
    if (left == 1) break;
    const float direct = gradient * step.update, upstream = grad_out[(row + row_step) * Width + unit];
    load_values<Width>(kept + (row + row_step) * Step::kValues * Width + unit, next);
    if (left > kStepsAhead) {
      prefetch_row(kept, row + kStepsAhead * row_step, Step::kValues * Width);
      prefetch_row(grad_out, row + kStepsAhead * row_step, Width);
    }
    __syncthreads();
    float sums[kGruGates] = {};
    weights.template multiply<Width>(shared, sums);
    gradient = warp_sum(sums[0] + sums[1] + sums[2], 2) + direct + upstream;
  }
}

template <class Body>
bool with_width(int64_t width, const Body& body) {
  return width <= 128 && with_constant<32, 64, 128>(int(width), body);
}

}  // namespace

bool gru_takes_width(int64_t width) {
  return with_width(width, [](auto) {});
}

void gru_forward(const Gru& op, const float* inputs, const float* bias, float* out, float* kept,
                 const Queue& queue) {
  with_width(op.width, [&]<int Width>(std::integral_constant<int, Width>) {
    launch(forward_kernel<Width>, op.batch * op.directions, 2 * Width, 2 * Width * sizeof(float), queue, op,
           inputs, bias, out, kept);
  });
}

void gru_backward(const Gru& op, const float* kept, const float* grad_out, float* grad_inputs,
                  float* grad_states, const Queue& queue) {
  with_width(op.width, [&]<int Width>(std::integral_constant<int, Width>) {
    launch(backward_kernel<Width>, op.batch * op.directions, 2 * Width, 2 * kGruGates * Width * sizeof(float),
           queue, op, kept, grad_out, grad_inputs, grad_states);
  });
}

}  // namespace dcf
