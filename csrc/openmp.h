// Runs the core on the threads of torch's OpenMP runtime.
//
// The core links no runtime. torch's differs with the system and the release, and a second one would spin
// beside it. So ipex_lowbit/backends/cpu/openmp.py finds torch's, and passes in its entry points.
#pragma once

#include "platform.h"

namespace lb {

// Calls work(argument, rank) on up to `threads` threads, and waits for them. The caller has rank 0.
void fork_join(int threads, void (*work)(void* argument, int rank), void* argument);

}  // namespace lb

// Until one of these is called, the core runs on the calling thread alone.
extern "C" {
// These are GOMP_parallel and omp_get_thread_num, from one library.
LB_EXPORT void lb_use_gnu_openmp(void* parallel, void* thread_number);
// These are __kmpc_fork_call, __kmpc_push_num_threads and __kmpc_global_thread_num, from LLVM or Intel.
LB_EXPORT void lb_use_llvm_openmp(void* fork_call, void* push_threads, void* global_thread_number);
}
