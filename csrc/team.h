// The threads of one call.
#pragma once

#include <atomic>
#include <chrono>

#include "api.h"
#include "openmp.h"

namespace lb {
namespace {

constexpr i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 greater(i64 a, i64 b) { return a > b ? a : b; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Memory that a thread will read soon: the same `bytes` of each of a few streams. It fetches them while it
// waits.
struct Upcoming {
  const u8* first = nullptr;
  i64 streams = 0, stride = 0, bytes = 0;

  // Fetches one more line of each stream, if any is left.
  bool fetch_next() {
    if (fetched_ >= bytes) return false;
    for (i64 stream = 0; stream < streams; ++stream) prefetch_far(first, stream * stride + fetched_);
    fetched_ += 64;
    return true;
  }

  i64 fetched_ = 0;
};

// One thread's view of a parallel region. Every thread calls `each` with the same counts in the same order.
// A stage ends when its tasks are done, not when all threads arrive, so a late thread holds up nobody.
class Team {
 public:
  template <class Body>
  static void run(int threads, Body body) {
    Progress progress(threads);
    auto work = [&](int rank) {
      Team team(progress, rank);
      body(team);
    };
    fork_join(
        threads, [](void* address, int rank) { (*static_cast<decltype(work)*>(address))(rank); }, &work);
  }

  Upcoming upcoming;

  int rank() const { return rank_; }
  i64 shares() const { return progress_.shares; }

  // The first task of this thread's own run, in a stage of `count` tasks.
  i64 first_task(i64 count) const { return ceil_div(rank_ % progress_.shares * count, progress_.shares); }

  // Runs task(0..count-1) across the team. Each thread has a run of neighbouring tasks, which keeps memory
  // streaming. Done with its own, it takes half of what another has left, which evens out fast and slow
  // cores.
  template <class Task>
  void each(i64 count, Task task) {
    const i64 end = base_ + count, shares = progress_.shares;
    for (i64 turn = 0, spins = 0; progress_.done.load(std::memory_order_acquire) < end; ++turn) {
      if (turn >= shares) {
        if (upcoming.fetch_next()) continue;
        ++spins < kSpinsBeforeYield ? spin_once() : yield_thread();
        continue;
      }
      const i64 share = (rank_ + turn) % shares;
      const i64 first = base_ + ceil_div(share * count, shares),
                last = base_ + ceil_div((share + 1) * count, shares);
      if (first == last) continue;
      std::atomic<i64>& claimed = progress_.claimed[share].value;
      i64 finished = 0;
      for (i64 seen = claimed.load(std::memory_order_relaxed); seen < last;) {
        const i64 at = greater(seen, first), run = greater(1, (last - at) / (turn ? 2 : 4));
        if (!claimed.compare_exchange_weak(seen, at + run, std::memory_order_relaxed)) continue;
        for (i64 index = at; index < at + run; ++index) task(index - base_);
        finished += run;
        seen = at + run;
      }
      if (finished) progress_.done.fetch_add(finished, std::memory_order_release);
    }
    base_ = end;
  }

 private:
  static constexpr int kSpinsBeforeYield = 4096, kMostShares = 64;

  // Tasks are numbered on from stage to stage, so no counter is ever reset.
  struct Progress {
    struct alignas(64) Counter {
      std::atomic<i64> value;
    };
    explicit Progress(int threads) : shares(greater(1, lesser(threads, kMostShares))) {
      for (i64 share = 0; share < shares; ++share) claimed[share].value.store(0, std::memory_order_relaxed);
    }
    const i64 shares;
    alignas(64) std::atomic<i64> done{0};
    Counter claimed[kMostShares];
  };

  Team(Progress& progress, int rank) : progress_(progress), rank_(rank) {}

  Progress& progress_;
  int rank_;
  i64 base_ = 0;
};

}  // namespace
}  // namespace lb
