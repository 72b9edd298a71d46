// The scheduler behind device.h. DCASEFAST_THREAD_ORDER is "ascending" (the default) or "descending".
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/device.cuh"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
static void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
static void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

namespace dcf {

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace host {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 * 1024;

// As on a card, threads that have returned no longer count.
struct Barrier {
  int members = 0, waiting = 0, generation = 0;

  void release_if_complete() {
    if (waiting < members) return;
    waiting = 0;
    ++generation;
  }
  void leave() {
    --members;
    release_if_complete();
  }
  void wait() {
    const int entered = generation;
    ++waiting;
    release_if_complete();
    wait_until([&] { return generation != entered; });
  }
};

struct Warp {
  Barrier barrier;
  unsigned char lanes[2][kWarp * kLaneBytes];  // alternating, so that a fast lane cannot overwrite
};

// A ucontext costs system calls at each switch, so it only starts a fibre; these jumps do the rest.
struct Context {
  void* registers[5];
};

__attribute__((noinline, no_sanitize("address"))) void jump(Context& to) {
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline, no_sanitize("address"))) void switch_context(Context& from, Context& to,
                                                                      const ucontext_t* fresh = nullptr) {
  if (__builtin_setjmp(from.registers)) return;
  if (fresh) setcontext(fresh);
  jump(to);
}

struct Fibre {
  Context context;
  bool started = false;
  const std::function<bool()>* ready = nullptr;
  bool done = false;
};

struct Block {
  const std::function<void()>& thread;
  std::vector<Fibre> fibres;
  std::vector<Warp> warps;
  void* memory;
  Barrier barrier{};
  Context scheduler{};
  const void* scheduler_stack = nullptr;
  size_t scheduler_stack_bytes = 0;
  int rank = 0;
};

Block* block;

char* stack_of(int rank) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return stacks + rank * kStackBytes;
}

void switch_to_scheduler() {
  Fibre& fibre = block->fibres[block->rank];
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(fibre.done ? nullptr : &saved, block->scheduler_stack,
                                 block->scheduler_stack_bytes);
  switch_context(fibre.context, block->scheduler);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void fibre_main() {
  __sanitizer_finish_switch_fiber(nullptr, &block->scheduler_stack, &block->scheduler_stack_bytes);
  block->thread();
  block->fibres[block->rank].done = true;
  block->barrier.leave();
  block->warps[block->rank / kWarp].barrier.leave();
  switch_to_scheduler();
}

const ucontext_t* start_of(int rank) {
  static ucontext_t context;
  [[maybe_unused]] static const int filled = getcontext(&context);
  context.uc_stack = {stack_of(rank), 0, kStackBytes};
  makecontext(&context, fibre_main, 0);
  return &context;
}

uint3 coordinates(uint64_t index, dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

bool try_resume(int rank) {
  Fibre& fibre = block->fibres[rank];
  if (fibre.done || (fibre.ready && !(*fibre.ready)())) return false;
  block->rank = rank;
  threadIdx = coordinates(rank, blockDim);
  const ucontext_t* fresh = std::exchange(fibre.started, true) ? nullptr : start_of(rank);
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, stack_of(rank), kStackBytes);
  switch_context(block->scheduler, fibre.context, fresh);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
  return true;
}

// Runs one warp for as long as any of its lanes can go on.
bool advance_warp(int warp, bool descending) {
  const int first = warp * kWarp, lanes = std::min<int>(kWarp, block->fibres.size() - first);
  for (bool advanced = false;; advanced = true) {
    bool moved = false;
    for (int i = 0; i < lanes; ++i) moved |= try_resume(first + (descending ? lanes - 1 - i : i));
    if (!moved) return advanced;
  }
}

void run_block(int threads, size_t shared_bytes, bool descending, const std::function<void()>& thread) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 1024, shared_bytes)) throw std::bad_alloc();
  const std::unique_ptr<void, decltype(&free)> owner(memory, free);
  if (shared_bytes) std::memset(memory, 0xff, shared_bytes);

  const int warps = ceil_div(threads, kWarp);
  Block state{thread, std::vector<Fibre>(threads), std::vector<Warp>(warps), memory};
  block = &state;
  for (int rank = 0; rank < threads; ++rank) {
    ++state.barrier.members;
    ++state.warps[rank / kWarp].barrier.members;
    std::memset(state.warps[rank / kWarp].lanes, 0xff, sizeof(Warp::lanes));
  }
  while (state.barrier.members > 0) {
    bool moved = false;
    for (int i = 0; i < warps; ++i) moved |= advance_warp(descending ? warps - 1 - i : i, descending);
    if (!moved) throw std::runtime_error("deadlock: every thread of a block waits");
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 size, size_t shared_bytes, const std::function<void()>& thread) {
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z, threads = uint64_t{size.x} * size.y * size.z;
  if (blocks == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || threads == 0 ||
      threads > kMaxThreads || size.z > 64 || shared_bytes > kSharedLimit) {
    throw std::runtime_error("CUDA: invalid configuration argument");
  }
  // One grid at a time, so that its state is in plain globals: ASan makes thread-local ones slow.
  static std::mutex device;
  const std::scoped_lock running(device);
  const char* order = std::getenv("DCASEFAST_THREAD_ORDER");
  const bool descending = order && std::string(order) == "descending";
  gridDim = grid;
  blockDim = size;
  for (uint64_t i = 0; i < blocks; ++i) {
    blockIdx = coordinates(descending ? blocks - 1 - i : i, grid);
    run_block(threads, shared_bytes, descending, thread);
  }
}

void* block_memory() { return block->memory; }
int thread_rank() { return block->rank; }

void wait_until(const std::function<bool()>& ready) {
  // Always yields, so that the last thread to arrive does not jump the chosen order.
  Fibre& fibre = block->fibres[block->rank];
  fibre.ready = &ready;
  switch_to_scheduler();
  fibre.ready = nullptr;
}

const unsigned char* exchange_in_warp(const void* value, size_t bytes) {
  Warp& warp = block->warps[block->rank / kWarp];
  unsigned char* lanes = warp.lanes[warp.barrier.generation % 2];
  std::memcpy(lanes + block->rank % kWarp * kLaneBytes, value, bytes);
  warp.barrier.wait();
  return lanes;
}

}  // namespace host

void __syncthreads() { host::block->barrier.wait(); }
void __syncwarp() { host::block->warps[host::block->rank / kWarp].barrier.wait(); }

}  // namespace dcf
