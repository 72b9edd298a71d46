// What every back end and binding shares: function attributes, element types and the launch context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>

#ifdef __CUDACC__
#define DCF_INLINE __host__ __device__ __forceinline__
#define DCF_UNROLL _Pragma("unroll")
#else
#define DCF_INLINE inline __attribute__((always_inline))
#ifdef DCF_HOST_CUDA
#define DCF_UNROLL
#else
#define DCF_UNROLL _Pragma("GCC unroll 64")
#endif
#endif

namespace dcf {

enum class DType { float32, float16, bfloat16, float64, int16, int32, int64, uint8 };

template <class T>
DCF_INLINE constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <class T>
DCF_INLINE constexpr T round_up(T a, std::type_identity_t<T> b) {
  return ceil_div(a, b) * b;
}

// Where a kernel runs. CPU kernels may ignore it.
struct Queue {
  int device = 0;
  void* stream = nullptr;
  std::function<void*(size_t)> allocate;

  // Uninitialised memory from the caller's allocator, valid for the work that this call enqueues.
  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

// Runs `work` with the queue's device current. Each back end defines it.
void run_on(const Queue& queue, const std::function<void()>& work);

}  // namespace dcf
