// The thin layer's Hopper (sm_90a) part: the tensor copy engine, its barriers, and warpgroup products.
//
// Tiles in shared memory are rows of 64 halves (128 bytes). The eight 16-byte pieces of a row are swizzled by
// the row's *address*, so a tile copied to a 1024-byte boundary can be read starting from any of its rows.
#pragma once

#include "common/batch_norm.h"
#include "cuda/device.cuh"

namespace dcf {

constexpr int kWarpgroup = 128, kRowHalves = 64, kRowBytes = 128, kTileAlignment = 1024;

// Where piece `piece` of row `row` is, in bytes from an aligned tile's start.
DCF_INLINE int swizzled(int row, int piece) { return row * kRowBytes + (piece ^ row % 8) * 16; }

// Which axis of a product's operands runs along the rows of their tiles.
enum class Along { depth, outer };

// An operand in shared memory. Each 8 rows start `group_bytes` after the last 8. With Along::outer, each 64
// of the outer axis start `outer_bytes` after the last 64.
struct Operand {
  const unsigned char* start;
  int group_bytes, outer_bytes = 0;
};

// The corner of a box of 64 channels in a channels-last map. Outside it, loads give zero and stores do
// nothing.
struct Corner {
  int channel, left, top, clip;
};

}  // namespace dcf

#ifdef DCF_HOST_CUDA
#include "host_cuda/hopper.h"
#else
#include <cuda.h>

namespace dcf {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompilingForHopper = true;
#else
constexpr bool kCompilingForHopper = false;
#endif

// The probe's launch bound tells the host which build the driver has picked for the current device.
template <int Mark>
__global__ __launch_bounds__(kCompilingForHopper ? Mark : 2 * Mark) void hopper_probe() {}

inline bool runs_hopper_build() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, hopper_probe<kWarp>));
  return attributes.maxThreadsPerBlock == kWarp;
}

using BoxMap = CUtensorMap;

inline BoxMap box_map(const void* map, const MapShape& shape, int box_height, int box_width) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(shape.channels), cuuint64_t(shape.width), cuuint64_t(shape.height),
                              cuuint64_t(shape.batch)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1], 2 * sizes[0] * sizes[1] * sizes[2]};
  const cuuint32_t box[] = {kRowHalves, cuuint32_t(box_width), cuuint32_t(box_height), 1},
                   steps[] = {1, 1, 1, 1};
  BoxMap result;
  if (encode(&result, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(map), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA: the tensor copy engine cannot address this map");
  }
  return result;
}

DCF_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Orders this thread's earlier use of shared memory before the copy engine's.
DCF_DEVICE void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Counts the bytes that arrive in one slot of a pipeline. One thread expects and loads; all wait.
class CopyBarrier {
 public:
  DCF_DEVICE void reset() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address()) : "memory");
  }

  DCF_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  DCF_DEVICE void load(void* target, const void* source, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(target)),
        "l"(source), "r"(bytes), "r"(address())
        : "memory");
  }

  DCF_DEVICE void load(void* target, const BoxMap& map, Corner at) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
        "l"(&map), "r"(at.channel), "r"(at.left), "r"(at.top), "r"(at.clip), "r"(address())
        : "memory");
  }

  // Waits until the slot has been filled for the (fill + 1)-th time.
  DCF_DEVICE void wait(unsigned fill) {
    asm volatile(
        "{\n.reg .pred done;\nretry:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(fill % 2)
        : "memory");
  }

 private:
  DCF_DEVICE uint32_t address() const { return shared_address(&state_); }
  uint64_t state_;
};

DCF_DEVICE void store_box(const BoxMap& map, Corner at, const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.channel), "r"(at.left), "r"(at.top), "r"(at.clip), "r"(shared_address(source))
      : "memory");
}

// After this, the shared memory that this thread's stores read can be used again.
DCF_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Stores two 8 x 8 matrices of halves, transposed. A lane holds row lane / 4, columns 2 (lane % 4) and the
// next, of each; lane 8 m + i gives the address for column i of matrix m.
DCF_DEVICE void store_transposed(void* target, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(target)),
               "r"(first), "r"(second)
               : "memory");
}

DCF_DEVICE uint64_t descriptor(Operand operand) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  const uint32_t low = shared_address(operand.start) / 16 % (1 << 14) + (operand.outer_bytes / 16 << 16);
  return kSwizzle128 | uint64_t(operand.group_bytes / 16) << 32 | low;
}

// The instruction names every accumulator, so its text is put together here, 16 of them at a time.
// clang-format off
#define DCF_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define DCF_SUMS_16(i) DCF_SUMS_4(i), DCF_SUMS_4(i + 4), DCF_SUMS_4(i + 8), DCF_SUMS_4(i + 12)
#define DCF_SUMS_80 DCF_SUMS_16(0), DCF_SUMS_16(16), DCF_SUMS_16(32), DCF_SUMS_16(48), DCF_SUMS_16(64)
#define DCF_SUMS_96 DCF_SUMS_80, DCF_SUMS_16(80)
#define DCF_SUMS_128 DCF_SUMS_96, DCF_SUMS_16(96), DCF_SUMS_16(112)
#define DCF_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define DCF_NAMES_80 DCF_TEN() "," DCF_TEN(1) "," DCF_TEN(2) "," DCF_TEN(3) "," DCF_TEN(4) "," DCF_TEN(5) "," \
                     DCF_TEN(6) "," DCF_TEN(7)
#define DCF_NAMES_96 DCF_NAMES_80 "," DCF_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define DCF_NAMES_128 DCF_NAMES_80 "," DCF_TEN(8) "," DCF_TEN(9) "," DCF_TEN(10) "," DCF_TEN(11) \
                      ",%120,%121,%122,%123,%124,%125,%126,%127"
#define DCF_WGMMA(type, n, count, a_at, b_at, add_at, transposed_at)                                      \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #add_at ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" DCF_NAMES_##count     \
               "}, %" #a_at ", %" #b_at ", add, 1, 1, %" #transposed_at ", %" #transposed_at ";\n}"       \
               : DCF_SUMS_##count                                                                         \
               : "l"(descriptor(a)), "l"(descriptor(b)), "r"(int(add)), "n"(int(Layout == Along::outer)))
#define DCF_WGMMA_OF(type)                                                       \
  if constexpr (Count == 80) DCF_WGMMA(type, 160, 80, 80, 81, 82, 83);           \
  else if constexpr (Count == 96) DCF_WGMMA(type, 192, 96, 96, 97, 98, 99);      \
  else DCF_WGMMA(type, 256, 128, 128, 129, 130, 131)
// clang-format on

// Starts sums = a b (+ sums if `add`) for a of 64 x 16 and b of 16 x 2 Count. sums[4 j + 2 r + c] is row
// 16 warp + 8 r + lane / 4 and column 8 j + 2 (lane % 4) + c.
template <class T, Along Layout, int Count>
DCF_DEVICE void start_product(float (&sums)[Count], Operand a, Operand b, bool add) {
  static_assert(Count == 80 || Count == 96 || Count == 128);
  if constexpr (std::is_same_v<T, __half>) {
    DCF_WGMMA_OF("f16");
  } else {
    DCF_WGMMA_OF("bf16");
  }
}

DCF_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Ends a batch of products, and waits for this warp's share of all batches before it.
DCF_DEVICE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <int Count>
DCF_DEVICE void wait_for_products(float (&sums)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  DCF_UNROLL
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");  // no read moves above the wait
}

}  // namespace dcf
#endif
