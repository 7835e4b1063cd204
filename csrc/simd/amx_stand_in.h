// The tile instructions as scalar code, after Intel's manual, so that tests can run the AMX kernels on any
// CPU. It aborts where the processor would fault.
#pragma once

#include <atomic>
#include <cstdio>

// AMX gives the same bits as the vector kernels, so only this count shows a test which of them ran.
extern "C" {
LB_EXPORT std::atomic<std::int64_t> lb_amx_multiplies{0};
}

namespace lb {
namespace {

class AmxStandIn {
 public:
  static AmxStandIn& of_this_thread() {
    thread_local AmxStandIn own;
    return own;
  }

  void configure(const void* shapes) {
    std::memcpy(&shapes_, shapes, sizeof shapes_);
    require(shapes_.palette == 1 && shapes_.start_row == 0, "the palette is not 1");
    for (u8 byte : shapes_.reserved) require(!byte, "a reserved byte is set");
    for (int tile = 0; tile < 16; ++tile) {
      require(rows(tile) <= (tile < kTiles ? 16 : 0) && row_bytes(tile) <= 64, "a tile is too large");
      require(!rows(tile) == !row_bytes(tile), "a tile has only one of its sizes");
    }
    std::memset(data_, 0, sizeof data_);
  }

  void release() { shapes_ = {}; }

  void zero(int tile) {
    require_usable(tile);
    std::memset(data_[tile], 0, sizeof data_[tile]);
  }

  void load(int tile, const void* from, i64 stride) {
    zero(tile);
    for (int row = 0; row < rows(tile); ++row)
      std::memcpy(data_[tile][row], static_cast<const u8*>(from) + row * stride, row_bytes(tile));
  }

  void store(int tile, void* to, i64 stride) {
    require_usable(tile);
    for (int row = 0; row < rows(tile); ++row)
      std::memcpy(static_cast<u8*>(to) + row * stride, data_[tile][row], row_bytes(tile));
  }

  // tdpbsud: the bytes of `a` are signed, and those of `b` unsigned. The sums wrap around.
#if defined(__GNUC__)
  __attribute__((no_sanitize("address", "undefined")))
#endif
  void multiply(int sums, int a, int b) {
    for (int tile : {sums, a, b}) require_usable(tile);
    require(sums != a && sums != b && a != b, "two operands are one tile");
    require(rows(sums) == rows(a) && row_bytes(sums) == row_bytes(b) && row_bytes(a) == 4 * rows(b),
            "the operands' shapes do not agree");
    lb_amx_multiplies.fetch_add(1, std::memory_order_relaxed);
    for (int m = 0; m < rows(sums); ++m)
      for (int k = 0; k < rows(b); ++k)
        for (int n = 0; n < row_bytes(sums) / 4; ++n)
          for (int shift = 0; shift < 32; shift += 8)
            data_[sums][m][n] +=
                std::uint32_t(std::int8_t(data_[a][m][k] >> shift) * u8(data_[b][k][n] >> shift));
  }

 private:
  static constexpr int kTiles = 8;

  static void require(bool holds, const char* fault) {
    if (holds) return;
    std::fprintf(stderr, "AMX fault: %s.\n", fault);
    std::abort();
  }

  void require_usable(int tile) const {
    require(shapes_.palette, "this thread has no tile configuration");
    require(tile < kTiles && rows(tile) && row_bytes(tile) % 4 == 0, "a tile has no valid shape");
  }

  int rows(int tile) const { return shapes_.rows[tile]; }
  int row_bytes(int tile) const { return shapes_.row_bytes[tile]; }

  AmxShapes shapes_ = {};
  std::uint32_t data_[kTiles][16][16] = {};
};

}  // namespace
}  // namespace lb

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig AmxStandIn::of_this_thread().configure
#define _tile_release AmxStandIn::of_this_thread().release
#define _tile_zero AmxStandIn::of_this_thread().zero
#define _tile_loadd AmxStandIn::of_this_thread().load
#define _tile_stored AmxStandIn::of_this_thread().store
#define _tile_dpbsud AmxStandIn::of_this_thread().multiply
