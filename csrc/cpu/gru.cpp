#include "common/gru.h"

#include "cpu/patch.h"

namespace dcf {
namespace {

// A thread takes this many clips through all steps of one direction, so the weights are read once for them.
constexpr int kClips = 4;
constexpr int kUnitVectors = kStripVectors / 2, kUnits = kUnitVectors * kLanes;
constexpr int kKeptValues = GruStep<Vec>::kValues;
constexpr int kBackwardVectors = 2;
constexpr int kWidthStep = 32, kWidest = 512;

DCF_INLINE Vec sigmoid(Vec x) {
  constexpr float kLimit = 87, kRounder = 1.5f * (1 << 23);
  x = x > kLimit ? broadcast(kLimit) : x < -kLimit ? broadcast(-kLimit) : x;
  // exp(-x) = 2^whole exp(rest), with ln 2 in two parts so that the rest is exact.
  const Vec rounded = kRounder - x * 1.44269504f, whole = rounded - kRounder;
  const Vec rest = -x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Vec series = broadcast(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * rest + term;
  const Vec power = reinterpret_cast<Vec>(((reinterpret_cast<IntVec>(rounded) + 127) & 255) << 23);
  return 1.0f / (1.0f + series * power);
}

// Adds to each clip's sums its row of `left`, times `vectors` vectors of each row of `right`.
template <int clips, int vectors>
DCF_INLINE void multiply(Vec (&sums)[clips][vectors], const float* left, int64_t left_stride,
                         const float* right, int right_stride, int depth) {
  for (int at = 0; at < depth; ++at, right += right_stride) {
    DCF_UNROLL
    for (int i = 0; i < clips * vectors; ++i)
      sums[i / vectors][i % vectors] +=
          left[i / vectors * left_stride + at] * load(right + i % vectors * kLanes);
  }
}

// Calls body(clips as a constant, first clip, direction) for all of the batch.
template <class Body>
void for_each_group(const Gru& op, const Body& body) {
  const int64_t size = std::clamp<int64_t>(op.batch * op.directions / thread_count(), 1, kClips);
  const int64_t groups = ceil_div(op.batch, size), count = groups * op.directions;
  parallel_for(count, part_count(count), [&](int, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index % groups * size, clips = std::min(size, op.batch - first);
      [&]<int... less>(std::integer_sequence<int, less...>) {
        ((clips == less + 1 ? body(std::integral_constant<int, less + 1>{}, first, index / groups) : void()),
         ...);
      }(std::make_integer_sequence<int, kClips>{});
    }
  });
}

// (directions, width / kUnits, width, gates, kUnits): the order in which the forward pass reads the weights.
const float* pack_weights(const Gru& op, const Queue& queue) {
  const int width = op.width;
  float* packed = queue.scratch<float>(op.directions * kGruGates * width * width);
  for (int row = 0; row < op.directions * kGruGates * width; ++row) {
    const int unit = row % width, gate = row / width % kGruGates, direction = row / width / kGruGates;
    float* target = packed + (direction * width + unit / kUnits * kUnits) * kGruGates * width +
                    gate * kUnits + unit % kUnits;
    for (int at = 0; at < width; ++at) target[at * kGruGates * kUnits] = op.weights[row * width + at];
  }
  return packed;
}

}  // namespace

bool gru_takes_width(int64_t width) { return width % kWidthStep == 0 && width <= kWidest; }

void gru_forward(const Gru& op, const float* inputs, const float* bias, float* out, float* kept,
                 const Queue& queue) {
  const float* packed = pack_weights(op, queue);
  const int width = op.width;
  const int64_t clip_rows = op.steps * op.directions;
  for_each_group(op, [&](auto clips, int64_t first_clip, int direction) {
    int64_t first_row = op.first_row(first_clip, direction);
    for (int64_t step = 0; step < op.steps; ++step, first_row += op.row_step(direction)) {
      const float* before = step ? out + (first_row - op.row_step(direction)) * width : nullptr;
      for (int first_unit = 0; first_unit < width; first_unit += kUnits) {
        Vec sums[clips][kGruGates * kUnitVectors] = {};
        const float* weights = packed + (direction * width + first_unit) * kGruGates * width;
        if (before) multiply(sums, before, clip_rows * width, weights, kGruGates * kUnits, width);
        for (int i = 0; i < clips * kUnitVectors; ++i) {
          const int clip = i / kUnitVectors, vector = i % kUnitVectors, unit = first_unit + vector * kLanes;
          const int64_t row = first_row + clip * clip_rows;
          const auto input = [&](int gate) { return load(inputs + (row * kGruGates + gate) * width + unit); };
          const auto state = [&](int gate) {
            return sums[clip][gate * kUnitVectors + vector] +
                   load(bias + (direction * kGruGates + gate) * width + unit);
          };
          GruStep<Vec> now{.reset = sigmoid(input(0) + state(0)),
                           .update = sigmoid(input(1) + state(1)),
                           .recurrent = state(2),
                           .before = before ? load(before + clip * clip_rows * width + unit) : Vec{}};
          now.candidate = 2.0f * sigmoid(2.0f * (input(2) + now.reset * now.recurrent)) - 1.0f;
          store(out + row * width + unit, now.after());
          if (!kept) continue;
          const Vec values[kKeptValues] = {now.reset, now.update, now.candidate, now.recurrent, now.before};
          for (int value = 0; value < kKeptValues; ++value)
            store(kept + (row * kKeptValues + value) * width + unit, values[value]);
        }
      }
    }
  });
}

void gru_backward(const Gru& op, const float* kept, const float* grad_out, float* grad_inputs,
                  float* grad_states, const Queue&) {
  const int width = op.width, gates_width = kGruGates * width;
  const int64_t clip_rows = op.steps * op.directions;
  for_each_group(op, [&](auto clips, int64_t first_clip, int direction) {
    const int row_step = op.row_step(direction);
    int64_t first_row = op.first_row(first_clip, direction) + (op.steps - 1) * row_step;
    // What reaches each state through the update gate of the step after it.
    float carried[clips][kWidest] = {};
    for (int64_t step = 0; step < op.steps; ++step, first_row -= row_step) {
      for (int first_unit = 0; first_unit < width; first_unit += kBackwardVectors * kLanes) {
        Vec sums[clips][kBackwardVectors] = {};
        const float* weights = op.weights + direction * gates_width * width + first_unit;
        if (step)
          multiply(sums, grad_states + (first_row + row_step) * gates_width, clip_rows * gates_width, weights,
                   width, gates_width);
        for (int i = 0; i < clips * kBackwardVectors; ++i) {
          const int clip = i / kBackwardVectors, vector = i % kBackwardVectors,
                    unit = first_unit + vector * kLanes;
          const int64_t row = first_row + clip * clip_rows;
          const auto value = [&](int index) {
            return load(kept + (row * kKeptValues + index) * width + unit);
          };
          const GruStep<Vec> now{value(0), value(1), value(2), value(3), value(4)};
          const Vec gradient =
              sums[clip][vector] + load(carried[clip] + unit) + load(grad_out + row * width + unit);
          Vec of_input[kGruGates], of_state[kGruGates];
          now.gradients(gradient, of_input, of_state);
          store(carried[clip] + unit, now.update * gradient);
          for (int gate = 0; gate < kGruGates; ++gate) {
            store(grad_inputs + row * gates_width + gate * width + unit, of_input[gate]);
            store(grad_states + row * gates_width + gate * width + unit, of_state[gate]);
          }
        }
      }
    }
  });
}

}  // namespace dcf
