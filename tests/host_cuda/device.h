// csrc/cuda/device.cuh for the host: a block's threads are fibres that switch only when they wait.
//
// A thread runs as far ahead of the others as its barriers allow, so a missing barrier gives a wrong result
// in ascending or in descending thread order. Shared memory starts as NaN and has its exact size.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/portable.h"

#undef __global__
#undef __device__
#undef __host__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

namespace dcf {

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace host {

constexpr int kSharedLimit = 227 * 1024;
constexpr size_t kLaneBytes = 16;

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);
void* block_memory();
int thread_rank();

// Lets other threads run until `ready` holds.
void wait_until(const std::function<bool()>& ready);

// Publishes `bytes` of this lane and returns all lanes' values, kLaneBytes apart, once the warp has.
const unsigned char* exchange_in_warp(const void* value, size_t bytes);

}  // namespace host

void __syncthreads();
void __syncwarp();

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  std::memcpy(&value, host::exchange_in_warp(&value, sizeof value) + lane % 32 * host::kLaneBytes,
              sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, host::thread_rank() ^ distance);
}

template <class T>
T __ldg(const T* source) {
  return *source;
}

inline void prefetch_to_l2(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline float __log2f(float value) { return std::log2(value); }
using std::max;
using std::min;

// Few and odd, so that small tests take several turns of a grid-stride loop and end unevenly.
inline int multiprocessor_count(const Queue&) { return 3; }
inline int shared_memory_limit(const Queue&) { return host::kSharedLimit; }

template <class Kernel>
int resident_blocks(Kernel, int, size_t, const Queue& queue) {
  return multiprocessor_count(queue);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, const Queue&,
            const Arguments&... arguments) {
  host::run_grid(grid, block, shared_bytes, [&] { kernel(arguments...); });
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(host::block_memory());
}

}  // namespace dcf
