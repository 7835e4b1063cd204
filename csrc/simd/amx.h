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

#if defined(LB_AMX_STAND_IN)
#include "amx_stand_in.h"
#endif
