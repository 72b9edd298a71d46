// Kaldi's steps within each frame. They have kernels of their own, so the others spend no register on them.
#pragma once

#include "common/logmel.h"

namespace dcf {

// Writes the prepared frames end to end in scratch memory. The result has no preparation and no padding, and
// gives the features that `op` stands for.
LogMel on_prepared_frames(const LogMel& op, const Queue& queue);

// Takes (clips * frames, n_fft) gradients back through the preparation, in place.
void differentiate_preparation(const LogMel& op, float* frame_gradients, const Queue& queue);

}  // namespace dcf
