// The memory that a call works in.
#pragma once

#include <cstdlib>

#include "team.h"

namespace lb {
namespace {

constexpr i64 kScratchAlignment = 64;

// The calling thread's scratch memory, which is kept from call to call.
class Scratch {
 public:
  // The address of at least `bytes`, or 0 when memory has run out.
  static i64 reserve(i64 bytes) {
    Scratch& scratch = own();
    if (bytes > scratch.size_) {
      scratch.release();
      const i64 size = bytes + lesser(bytes / 4, kKeptBytes / 16);
      scratch.data_ = std::malloc(size + kScratchAlignment);
      if (!scratch.data_) return 0;
      scratch.size_ = size;
      free_at_thread_exit(scratch.data_);
      prefer_huge_pages(scratch.data_, size);  // A strip of a matmul touches one small page for each token.
    }
    return round_up(i64(reinterpret_cast<std::uintptr_t>(scratch.data_)), kScratchAlignment);
  }

  // Gives back what an unusually large call needed.
  static void trim() {
    if (own().size_ > kKeptBytes) own().release();
  }

 private:
  static constexpr i64 kKeptBytes = i64(128) << 20;

  static Scratch& own() {
    thread_local Scratch scratch;
    return scratch;
  }

  void release() {
    free_at_thread_exit(nullptr);
    std::free(data_);
    data_ = nullptr;
    size_ = -1;
  }

  void* data_ = nullptr;
  i64 size_ = -1;
};

// Cuts scratch memory into pieces. Every thread of a team makes the same cuts with an arena of its own, so
// they agree on the addresses without a word. An arena at address 0 only adds up the sizes.
class Arena {
 public:
  Arena(i64 base, Cores cores, int rank = 0)
      : base_(base), threads_(cores.threads), rank_(rank), has_amx_(cores.have_amx) {}

  bool only_measures() const { return !base_; }
  i64 used() const { return used_; }
  int threads() const { return threads_; }
  bool has_amx() const { return has_amx_; }

  // A piece that all threads share.
  template <class T>
  T* take(i64 count) {
    return reinterpret_cast<T*>(advance(bytes<T>(count)));
  }

  // A piece for this thread alone.
  template <class T>
  T* take_own(i64 count) {
    return reinterpret_cast<T*>(advance(threads_ * bytes<T>(count)) + rank_ * bytes<T>(count));
  }

 private:
  // No machine has this much memory, and sums that stop here cannot overflow.
  static constexpr i64 kTooMuch = i64(1) << 60;

  template <class T>
  static i64 bytes(i64 count) {
    return round_up(count * i64(sizeof(T)), kScratchAlignment);
  }

  i64 advance(i64 bytes) {
    const i64 address = base_ + used_;
    used_ = lesser(used_ + bytes, kTooMuch);
    return address;
  }

  i64 base_, used_ = 0;
  int threads_, rank_;
  bool has_amx_;
};

}  // namespace
}  // namespace lb
