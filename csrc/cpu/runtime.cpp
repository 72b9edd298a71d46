#include "cpu/runtime.h"

#include <pthread.h>
#include <sched.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include "common/portable.h"
#include "cpu/parallel.h"
#include "cpu/workers.h"

namespace dcf {
namespace {

// This module loads at its first use, which may be after a fork, in a child of a parent that ran torch's
// threads.
bool was_forked_before_loading() {
  std::string status, skipped;
  std::getline(std::ifstream("/proc/self/stat"), status);
  // The flags are the seventh field after the command's name. Without /proc they stay zero.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  constexpr unsigned kForkedWithoutExec = 0x40;
  return flags & kForkedWithoutExec;
}

// GNU OpenMP's workers do not survive fork(): a parallel region in the child would wait for them forever.
bool is_forked_child = was_forked_before_loading();
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

#ifndef _OPENMP
// As OpenMP would choose.
int default_worker_count() {
  const char* asked = std::getenv("OMP_NUM_THREADS");
  if (asked && std::atoi(asked) > 0) return std::atoi(asked);
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

thread_local int workers = default_worker_count();
#endif

}  // namespace

#ifdef _OPENMP
int thread_count() { return is_forked_child || omp_in_parallel() ? 1 : omp_get_max_threads(); }
int worker_count() { return thread_count(); }
void set_thread_count(int threads) { omp_set_num_threads(threads); }
bool has_openmp() { return true; }
#else
int thread_count() { return 1; }
int worker_count() { return is_forked_child ? 1 : workers; }
void set_thread_count(int threads) { workers = threads; }
bool has_openmp() { return false; }
#endif

std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

void run_on(const Queue&, const std::function<void()>& work) { work(); }

}  // namespace dcf
