// One GRU layer's recurrence from a zero state, in float32. Gates are in torch's order: reset, update, new.
#pragma once

#include "common/portable.h"

namespace dcf {

constexpr int kGruGates = 3;

// What the backward pass needs of one step. `recurrent` is the new gate's product with the state.
template <class V>
struct GruStep {
  static constexpr int kValues = 5;
  V reset, update, candidate, recurrent, before;

  DCF_INLINE V after() const { return candidate + update * (before - candidate); }

  // From the gradient of after(), those of each gate's two products. `before` also gets update * gradient.
  DCF_INLINE void gradients(V gradient, V (&of_input)[kGruGates], V (&of_state)[kGruGates]) const {
    of_input[2] = gradient * (1.0f - update) * (1.0f - candidate * candidate);
    of_state[2] = of_input[2] * reset;
    of_state[1] = of_input[1] = gradient * (before - candidate) * update * (1.0f - update);
    of_state[0] = of_input[0] = of_state[2] * recurrent * (1.0f - reset);
  }
};

// The other arrays have a row for each (batch, step, direction). The second direction runs backwards.
struct Gru {
  int64_t batch, steps;
  int directions, width;
  const float* weights;  // (directions, 3 width, width)

  DCF_INLINE int64_t first_row(int64_t clip, int direction) const {
    return (clip * steps + (direction ? steps - 1 : 0)) * directions + direction;
  }
  DCF_INLINE int row_step(int direction) const { return direction ? -directions : directions; }
};

bool gru_takes_width(int64_t width);

// Rows are 3 width for `inputs` (the gates' products with the layer's input), width for `out`, and a GruStep
// of vectors for `kept`, which may be null. `bias` is (directions, 3 width).
void gru_forward(const Gru& op, const float* inputs, const float* bias, float* out, float* kept,
                 const Queue& queue);

// Writes the gradients of the gates' products with the input and with the state, 3 width to a row.
void gru_backward(const Gru& op, const float* kept, const float* grad_out, float* grad_inputs,
                  float* grad_states, const Queue& queue);

}  // namespace dcf
