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

// What a call may run on.
struct Cores {
  int threads;
  bool have_amx;
};

// Memory that a thread will read soon: the same `bytes` of each of a few streams. It fetches them while it
// waits.
struct Upcoming {
  const u8* first = nullptr;
  i64 streams = 0, stride = 0, bytes = 0, fetched = 0;

  // Fetches one more line of each stream, if any is left.
  bool fetch_next() {
    if (fetched >= bytes) return false;
    for (i64 stream = 0; stream < streams; ++stream) prefetch_far(first, stream * stride + fetched);
    fetched += 64;
    return true;
  }
};

// Stands for a function that has nothing to do.
struct Nothing {
  template <class... Arguments>
  void operator()(Arguments...) const {}
};

// A little serial work after a stage's tasks, if it is needed.
template <class Body>
struct Finishing {
  bool is_needed;
  Body body;
};
template <class Body>
Finishing(bool, Body) -> Finishing<Body>;

// One thread's view of a parallel region. Every thread calls `each` with the same counts in the same order.
// A stage ends when its tasks are done, not when all threads arrive, so a late thread holds up nobody.
class Team {
 public:
  // With a profile, the calling thread runs every task itself and times it.
  template <class Body>
  static void run(int threads, Body body, StageProfile* profile = nullptr) {
    Progress progress(threads, profile);
    auto work = [&](int rank) {
      Team team(progress, rank);
      body(team);
    };
    fork_join(
        profile ? 1 : threads,
        [](void* address, int rank) { (*static_cast<decltype(work)*>(address))(rank); }, &work);
  }

  Upcoming upcoming;

  int rank() const { return rank_; }
  i64 shares() const { return progress_.shares; }

  // The first task of this thread's own run, in a stage of `count` tasks.
  i64 first_task(i64 count) const { return ceil_div(rank_ % progress_.shares * count, progress_.shares); }

  bool is_last_task(i64 task, i64 count) const {
    return task + 1 == ceil_div((rank_ % progress_.shares + 1) * count, progress_.shares);
  }

  // Runs task(0..count-1) across the team. The thread that ends the last of them then does the finishing,
  // which saves the team a second wait.
  template <class Task, class Finish = Nothing>
  void each(i64 count, Task task, Finishing<Finish> finish = {}) {
    auto last = [&](i64) { finish.body(); };
    if (!count) return;
    const Work tasks = Work::of(task), ending = finish.is_needed ? Work::of(last) : Work{};
    progress_.profile ? time_stage(count, tasks, ending) : share_stage(count, tasks, ending);
  }

 private:
  static constexpr int kSpinsBeforeYield = 4096, kMostShares = 256, kNeighbours = 4, kSpinsBetweenLooks = 16;

  struct Work {
    void (*call)(void* body, i64 index);
    void* body;

    template <class Body>
    static Work of(Body& body) {
      return {[](void* address, i64 index) { (*static_cast<Body*>(address))(index); }, &body};
    }
    void operator()(i64 index) const { call(body, index); }
  };

  // Tasks are numbered on from stage to stage, so no counter is ever reset.
  struct Progress {
    struct alignas(64) Counter {
      std::atomic<i64> value;
    };
    Progress(int threads, StageProfile* profile)
        : shares(greater(1, lesser(threads, kMostShares))), profile(profile) {
      for (i64 share = 0; share < shares; ++share) claimed[share].value.store(0, std::memory_order_relaxed);
    }
    const i64 shares;
    StageProfile* const profile;
    alignas(64) std::atomic<i64> done{0};
    Counter claimed[kMostShares];
  };

  Team(Progress& progress, int rank) : progress_(progress), rank_(rank) {}

  // Each thread has a run of neighbouring tasks, which keeps memory streaming. Done with its own, it takes
  // half of what another has left, which evens out fast and slow cores. A look at another's counter takes
  // that cache line from its owner, so a thread that finds a few of them finished looks at the rest slowly.
  LB_NOINLINE void share_stage(i64 count, Work task, Work finish) {
    const i64 tasks_end = base_ + count, end = tasks_end + bool(finish.call), shares = progress_.shares;
    for (i64 turn = 0, misses = 0, spins = 0; progress_.done.load(std::memory_order_acquire) < end;) {
      if (turn >= shares || (misses > kNeighbours && (spins + 1) % kSpinsBetweenLooks)) {
        if (!upcoming.fetch_next()) spins < kSpinsBeforeYield ? spin_once() : yield_thread();
        ++spins;
        continue;
      }
      const i64 share = (rank_ + turn) % shares, divisor = turn++ ? 2 : 4;
      const i64 first = base_ + ceil_div(share * count, shares),
                last = base_ + ceil_div((share + 1) * count, shares);
      if (first == last) continue;
      std::atomic<i64>& claimed = progress_.claimed[share].value;
      i64 finished = 0;
      for (i64 seen = claimed.load(std::memory_order_relaxed); seen < last;) {
        const i64 at = greater(seen, first), run = greater(1, (last - at) / divisor);
        if (!claimed.compare_exchange_weak(seen, at + run, std::memory_order_relaxed)) continue;
        for (i64 index = at; index < at + run; ++index) task(index - base_);
        finished += run;
        seen = at + run;
      }
      ++spins;
      misses = finished ? 0 : misses + 1;
      if (!finished) continue;
      if (progress_.done.fetch_add(finished, std::memory_order_acq_rel) + finished == tasks_end &&
          finish.call) {
        finish(0);
        progress_.done.fetch_add(1, std::memory_order_release);
      }
    }
    base_ = end;
  }

  LB_NOINLINE void time_stage(i64 count, Work task, Work finish) const {
    const double start = seconds_now();
    for (i64 index = 0; index < count; ++index) task(index);
    const double middle = seconds_now();
    if (finish.call) finish(0);
    StageProfile& profile = *progress_.profile;
    if (profile.count < profile.room)
      profile.stages[profile.count] = {count, middle - start, seconds_now() - middle};
    ++profile.count;
  }

  Progress& progress_;
  int rank_;
  i64 base_ = 0;
};

}  // namespace
}  // namespace lb
