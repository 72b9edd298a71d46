#pragma once

#include <string>

namespace dcf {

// Why the kernels cannot run on this device, or nothing if they can.
std::string device_problem(int device);

}  // namespace dcf
