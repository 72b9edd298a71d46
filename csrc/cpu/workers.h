// What Python asks about threads, beyond what the kernels need.
#pragma once

namespace dcf {

// Threads or processes that may work on files: thread_count(), except that these need no OpenMP.
int worker_count();
bool has_openmp();

}  // namespace dcf
