// The threads of one call, and the scratch memory that they work in.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdlib>

#include "api.h"

namespace lb {
namespace {

constexpr i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 greater(i64 a, i64 b) { return a > b ? a : b; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// One thread's view of a parallel region. Every thread calls `each` with the same counts in the same order.
// A stage ends when its tasks are done, not when all threads arrive, so a late thread holds up nobody.
class Team {
 public:
  template <class Body>
  static void run(int threads, Body body) {
    Progress progress(threads);
    on_threads(threads, [&](int rank) {
      Team team(progress, rank);
      body(team);
    });
  }

  int rank() const { return rank_; }

  // Runs task(0..count-1) across the team. Each thread has a run of neighbouring tasks, which keeps memory
  // streaming. Done with its own, it takes half of what another has left, which evens out fast and slow
  // cores.
  template <class Task>
  void each(i64 count, Task task) {
    const i64 end = base_ + count, shares = progress_.shares;
    for (i64 turn = 0, spins = 0; progress_.done.load(std::memory_order_acquire) < end; ++turn) {
      if (turn >= shares) {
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

// Hands out pieces of the calling thread's scratch memory, which is kept from call to call.
class Arena {
 public:
  // Runs `carve` twice: to add up the sizes, and to hand out pointers. False when memory ran out.
  template <class Carve>
  static bool lay_out(Carve carve) {
    Arena sizing(0);
    carve(sizing);
    Memory& memory = own();
    if (sizing.used_ > memory.size) {
      memory.release();
      const i64 size = sizing.used_ + lesser(sizing.used_ / 4, kKeptBytes / 16);
      memory.data = std::malloc(size + kAlignment);
      if (!memory.data) return false;
      memory.size = size;
    }
    Arena arena(round_up(i64(reinterpret_cast<std::uintptr_t>(memory.data)), kAlignment));
    carve(arena);
    return true;
  }

  // Gives back what an unusually large call needed.
  static void trim() {
    if (own().size > kKeptBytes) own().release();
  }

  template <class T>
  T* take(i64 count) {
    const i64 address = base_ + used_;
    used_ += round_up(count * i64(sizeof(T)), kAlignment);
    return reinterpret_cast<T*>(address);
  }

 private:
  static constexpr i64 kAlignment = 64, kKeptBytes = i64(128) << 20;

  struct Memory {
    void* data = nullptr;
    i64 size = 0;
    void release() {
      std::free(data);
      data = nullptr;
      size = 0;
    }
    ~Memory() { release(); }
  };

  static Memory& own() {
    thread_local Memory memory;
    return memory;
  }

  explicit Arena(i64 base) : base_(base) {}

  i64 base_, used_ = 0;
};

// One equal piece of scratch memory for each thread of a team.
struct PerThread {
  u8* data;
  i64 stride;

  PerThread() = default;
  PerThread(Arena& arena, int threads, i64 bytes)
      : data(arena.take<u8>(threads * round_up(bytes, 64))), stride(round_up(bytes, 64)) {}

  template <class T>
  T* of(const Team& team) const {
    return reinterpret_cast<T*>(data + team.rank() * stride);
  }
};

}  // namespace
}  // namespace lb
