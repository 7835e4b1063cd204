// Intel's tile instructions. LB_AMX builds them in. With LB_AMX_STAND_IN, scalar code takes their place.
#pragma once

#include "simd.h"

namespace lb {
namespace {

// What ldtilecfg reads.
struct alignas(64) AmxShapes {
  u8 palette, start_row, reserved[14];
  std::uint16_t row_bytes[16];
  u8 rows[16];
};

}  // namespace
}  // namespace lb

#if defined(LB_AMX) && defined(LB_AMX_STAND_IN)
#include "amx_stand_in.h"
#elif defined(LB_AMX) && defined(__GNUC__) && !defined(__clang__)
// gcc 12's own macros do not say that a load reads memory, and their stride has only 32 bits on Windows.
#undef _tile_loadd
#undef _tile_stored
#define _tile_loadd(tile, from, stride) \
  asm volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(from), "r"(std::int64_t(stride)) : "memory")
#define _tile_stored(tile, to, stride) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"(std::int64_t(stride)) : "memory")
#endif
