#include "cuda/training_chain.h"

#include "cuda/device.cuh"

namespace dcf {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 4;
constexpr size_t kCopiesPerLaunch = 32;  // a kernel's arguments may take 4 KB

struct FilterCopies {
  FilterCopy each[kCopiesPerLaunch];
};

DCF_INLINE uint32_t value_count(const FilterCopy& copy) {
  return copy.sizes[0] * copy.sizes[1] * copy.sizes[2] * copy.sizes[3];
}

// A row of blocks for each copy.
template <class From, class To>
__global__ __launch_bounds__(kThreads) void copy_kernel(const __grid_constant__ FilterCopies copies) {
  const FilterCopy copy = copies.each[blockIdx.y];
  const uint32_t count = value_count(copy);
  for (uint32_t index = blockIdx.x * kThreads + threadIdx.x; index < count; index += gridDim.x * kThreads) {
    uint32_t rest = index;
    int64_t offset = 0;
    DCF_UNROLL
    for (int axis = 3; axis > 0; --axis) {
      offset += rest % copy.sizes[axis] * copy.strides[axis];
      rest /= copy.sizes[axis];
    }
    const From value = static_cast<const From*>(copy.source)[offset + rest * copy.strides[0]];
    static_cast<To*>(copy.target)[index] = static_cast<To>(value);
  }
}

}  // namespace

void copy_filters(const std::vector<FilterCopy>& copies, DType from, DType to, const Queue& queue) {
  for (size_t first = 0; first < copies.size(); first += kCopiesPerLaunch) {
    const unsigned count = std::min(copies.size() - first, kCopiesPerLaunch);
    FilterCopies some{};
    uint32_t largest = 0;
    for (unsigned i = 0; i < count; ++i) {
      some.each[i] = copies[first + i];
      largest = std::max(largest, value_count(some.each[i]));
    }
    const uint32_t most_blocks = kBlocksPerMultiprocessor * multiprocessor_count(queue);
    const dim3 grid(std::min(ceil_div(largest, kThreads), most_blocks), count);
    const bool rounds = from == DType::float32;
    with_float_type(rounds ? to : from, [&]<class T>(T) {
      launch(rounds ? copy_kernel<float, T> : copy_kernel<T, float>, grid, kThreads, 0, queue, some);
    });
  }
}

void Workspace::lend(const Queue& queue, const std::function<void(const Queue&)>& launch) {
  constexpr size_t kAlignment = 512;  // as torch's allocator gives
  size_t used = 0;
  const auto allocate = [&](size_t bytes) -> void* {
    const size_t start = used;
    used += round_up(bytes, kAlignment);
    if (bytes == 0) return nullptr;
    return used <= size ? memory + start : queue.allocate(bytes);
  };
  launch(Queue{queue.device, queue.stream, std::ref(allocate)});
  if (used > wanted) wanted = used;
}

}  // namespace dcf
