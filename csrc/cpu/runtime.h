// Threads and instruction sets of the CPU back end.
#pragma once

#include <string>
#include <vector>

namespace dcf {

// Threads a kernel may use: OpenMP's setting (which torch shares), or 1 in a forked child.
int thread_count();
void set_thread_count(int threads);

// The instruction sets this processor runs, best first.
std::vector<std::string> instruction_sets();

}  // namespace dcf
