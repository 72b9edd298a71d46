#include "cpu/runtime.h"

#include <pthread.h>

#include <fstream>
#include <sstream>

#include "common/portable.h"
#include "cpu/parallel.h"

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

}  // namespace

int thread_count() {
#ifdef _OPENMP
  if (!is_forked_child && !omp_in_parallel()) return omp_get_max_threads();
#endif
  return 1;
}

void set_thread_count([[maybe_unused]] int threads) {
#ifdef _OPENMP
  omp_set_num_threads(threads);
#endif
}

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
