// Makes the calls that gcc and clang make for `#pragma omp parallel num_threads(threads)`.
#include "openmp.h"

#include <atomic>

namespace lb {
namespace {

struct Job {
  void (*work)(void* argument, int rank);
  void* argument;
};

// A function that one thread may set while another calls it.
template <class Function>
struct EntryPoint : std::atomic<Function*> {
  void set(void* address) { this->store(reinterpret_cast<Function*>(address)); }
};

namespace gnu {

EntryPoint<void(void (*region)(void*), void* job, unsigned threads, unsigned flags)> parallel;
EntryPoint<int()> thread_number;

void region(void* address) {
  const Job& job = *static_cast<Job*>(address);
  job.work(job.argument, thread_number.load()());
}

void run(int threads, Job& job) { parallel.load()(region, &job, unsigned(threads), 0); }

}  // namespace gnu

namespace llvm {

// This is the runtime's ident_t, as clang fills it in without debug information.
struct Location {
  std::int32_t reserved_1 = 0, flags = 2, reserved_2 = 0, reserved_3 = 0;
  const char* source = ";unknown;unknown;0;0;;";
} location;

using Region = void(std::int32_t* global_thread, std::int32_t* rank, Job*);
EntryPoint<void(Location*, std::int32_t arguments, Region*, ...)> fork_call;
EntryPoint<void(Location*, std::int32_t global_thread, std::int32_t threads)> push_threads;
EntryPoint<std::int32_t(Location*)> global_thread_number;

void region(std::int32_t*, std::int32_t* rank, Job* job) { job->work(job->argument, *rank); }

void run(int threads, Job& job) {
  push_threads.load()(&location, global_thread_number.load()(&location), threads);
  fork_call.load()(&location, 1, region, &job);
}

}  // namespace llvm

std::atomic<void (*)(int threads, Job&)> runtime;

}  // namespace

void fork_join(int threads, void (*work)(void* argument, int rank), void* argument) {
  const auto run = runtime.load();
  if (threads <= 1 || !run) return work(argument, 0);
  Job job{work, argument};
  run(threads, job);
}

}  // namespace lb

using namespace lb;

void lb_use_gnu_openmp(void* parallel, void* thread_number) {
  gnu::parallel.set(parallel);
  gnu::thread_number.set(thread_number);
  runtime = gnu::run;
}

void lb_use_llvm_openmp(void* fork_call, void* push_threads, void* global_thread_number) {
  llvm::fork_call.set(fork_call);
  llvm::push_threads.set(push_threads);
  llvm::global_thread_number.set(global_thread_number);
  runtime = llvm::run;
}
