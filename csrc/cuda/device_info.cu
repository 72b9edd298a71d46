#include "cuda/device_info.h"

#include "cuda/device.cuh"

namespace dcf {

#ifdef DCF_HOST_CUDA
std::string device_problem(int) { return ""; }
void run_on(const Queue&, const std::function<void()>& work) { work(); }
#else
namespace {

__global__ void probe_kernel() {}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    check(cudaGetDevice(&previous_));
    changed_ = previous_ != device;
    // Set even when unchanged: a new thread, such as autograd's, has no context until then.
    check(cudaSetDevice(device));
  }
  ~DeviceGuard() {
    if (changed_) cudaSetDevice(previous_);
  }

 private:
  int previous_;
  bool changed_;
};

}  // namespace

std::string device_problem(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe_kernel));
    return "";
  } catch (const std::runtime_error& error) {
    cudaGetLastError();
    return std::string(error.what()) + " (the kernels were built by nvcc " +
           std::to_string(__CUDACC_VER_MAJOR__) + "." + std::to_string(__CUDACC_VER_MINOR__) +
           ", and need a driver for that CUDA or newer, and sm_75 or newer)";
  }
}

void run_on(const Queue& queue, const std::function<void()>& work) {
  const DeviceGuard guard(queue.device);
  work();
}
#endif

}  // namespace dcf
