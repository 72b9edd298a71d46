// The thin layer that kernels are written against. Tests swap in a version that runs them on the host.
//
// Besides this file, kernels use only threadIdx, blockIdx, blockDim, gridDim, __syncthreads, __syncwarp,
// __shfl_sync, __shfl_xor_sync, __ldg, __log2f, min and max. Shared memory is always dynamic, so that the
// host version can check its bounds.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/portable.h"

#ifdef DCF_HOST_CUDA
#include "host_cuda/device.h"
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace dcf {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute, const Queue& queue) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, queue.device));
  return value;
}

inline int multiprocessor_count(const Queue& queue) {
  return device_attribute(cudaDevAttrMultiProcessorCount, queue);
}

inline int shared_memory_limit(const Queue& queue) {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue);
}

template <class Kernel>
void allow_shared_memory(Kernel kernel, size_t bytes, const Queue& queue) {
  // Always the limit: a smaller value could shrink what another thread is about to launch with.
  if (bytes <= 48 * 1024) return;
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_memory_limit(queue)));
}

// How many blocks of `kernel` the whole device runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads, size_t shared_bytes, const Queue& queue) {
  allow_shared_memory(kernel, shared_bytes, queue);
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return (blocks > 0 ? blocks : 1) * multiprocessor_count(queue);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, const Queue& queue,
            const Arguments&... arguments) {
  allow_shared_memory(kernel, shared_bytes, queue);
  kernel<<<grid, block, shared_bytes, static_cast<cudaStream_t>(queue.stream)>>>(arguments...);
  check(cudaGetLastError());
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace dcf
#endif

#define DCF_DEVICE __device__ __forceinline__

namespace dcf {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// N values that move as one aligned access.
template <class T, int N>
struct alignas(sizeof(T) * N) Packet {
  T values[N];

  DCF_DEVICE T& operator[](int i) { return values[i]; }
  DCF_DEVICE const T& operator[](int i) const { return values[i]; }
};

// Packets travel as plain words: nvcc splits copies of structs that hold halves.
template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

template <int N, class T>
DCF_DEVICE Packet<T, N> load_packet(const T* source) {
  static_assert(sizeof(Word<sizeof(T) * N>) == sizeof(T) * N);
  const auto word = *reinterpret_cast<const Word<sizeof(T) * N>*>(source);
  Packet<T, N> packet;
  memcpy(static_cast<void*>(&packet), &word, sizeof word);
  return packet;
}

template <class T, int N>
DCF_DEVICE void store_packet(T* target, const Packet<T, N>& packet) {
  static_assert(sizeof(Word<sizeof(T) * N>) == sizeof(T) * N);
  Word<sizeof(T) * N> word;
  memcpy(&word, &packet, sizeof word);
  *reinterpret_cast<decltype(word)*>(target) = word;
}

// A packet of floats or halves that stays in its words until a value is read, so nothing waits for its load.
template <class T, int N>
struct Loaded {
  static constexpr int kWords = ceil_div<int>(sizeof(T) * N, 4);
  uint32_t words[kWords] = {};

  DCF_DEVICE void load(const T* source) {
    const auto word = *reinterpret_cast<const Word<sizeof(T) * N>*>(source);
    if constexpr (sizeof word == 2) {
      words[0] = word;
    } else {
      memcpy(words, &word, sizeof word);
    }
  }

  // Loads one value into a packet that is still zero there.
  DCF_DEVICE void load(int i, const T* source) {
    words[i * sizeof(T) / 4] |= uint32_t{*reinterpret_cast<const Word<sizeof(T)>*>(source)}
                                << i * sizeof(T) % 4 * 8;
  }

  DCF_DEVICE float operator[](int i) const {
    uint32_t bits = words[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, __half>) return __half(__half_raw{uint16_t(i % 2 ? bits >> 16 : bits)});
    if constexpr (std::is_same_v<T, __nv_bfloat16>) bits = i % 2 ? bits & 0xffff0000 : bits << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
};

// Rounds in pairs where it can: one instruction converts two values.
template <class T, int N>
DCF_DEVICE Packet<T, N> rounded(const float (&values)[N]) {
  Packet<T, N> packet;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    DCF_UNROLL
    for (int i = 0; i < N; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[i], values[i + 1]);
        memcpy(static_cast<void*>(&packet[i]), &pair, sizeof pair);
      } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[i], values[i + 1]);
        memcpy(static_cast<void*>(&packet[i]), &pair, sizeof pair);
      }
    }
  } else {
    DCF_UNROLL
    for (int i = 0; i < N; ++i) packet[i] = static_cast<T>(values[i]);
  }
  return packet;
}

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// The sum over each aligned group of `width` lanes, in a fixed order. The whole warp must call it.
template <class T>
DCF_DEVICE T warp_sum(T value, int width = kWarp) {
  for (int distance = width / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float16) return body(__half{});
  if (dtype == DType::bfloat16) return body(__nv_bfloat16{});
  throw std::invalid_argument("the kernel takes float32, float16 or bfloat16");
}

// Calls body(std::integral_constant) with whichever of the listed constants equals `value`.
template <auto... Constants, class Value, class Body>
bool with_constant(Value value, const Body& body) {
  return ((value == Constants && (body(std::integral_constant<Value, Constants>{}), true)) || ...);
}

}  // namespace dcf
