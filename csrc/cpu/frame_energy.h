// The sum of the squares of each prepared and windowed frame.
#pragma once

#include "common/logmel.h"

namespace dcf {

// `energies` is contiguous: (clips, frames).
void frame_energy(const LogMel& op, float* energies);

}  // namespace dcf
