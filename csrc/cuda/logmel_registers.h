#pragma once

#include "common/logmel.h"

namespace dcf {

// Launches the kernel that is tuned for common FFT sizes. False, with nothing done, if it does not take `op`.
bool try_logmel_in_registers(const LogMel& op, const FeatureView& out, const Queue& queue);

}  // namespace dcf
