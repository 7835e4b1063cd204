// The rotation of the rot formats: each block of 32 is multiplied by Sylvester's Hadamard matrix.
#pragma once

#include "codecs.h"

namespace lb {
namespace {

// This is 32^-0.5. The functions below leave it out, for their callers to fold into a scale.
constexpr float kRotationGain = 0.17677669529663687f;

template <int kDistance>
LB_INLINE F butterflies(F a) {
  constexpr auto sign = [](int lane) { return lane & kDistance ? -1.f : 1.f; };
  static constexpr float kSigns[kLanes] = {sign(0),  sign(1),  sign(2),  sign(3), sign(4),  sign(5),
                                           sign(6),  sign(7),  sign(8),  sign(9), sign(10), sign(11),
                                           sign(12), sign(13), sign(14), sign(15)};
  return fma(a, load(kSigns), swap_lanes<kDistance>(a));
}

LB_INLINE F rotate_lanes(F a) { return butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(a)))); }

// Rotates one block, which lies in two vectors.
LB_INLINE void rotate_block(F& low, F& high) {
  const F a = rotate_lanes(low), b = rotate_lanes(high);
  low = a + b;
  high = a - b;
}

// Rotates sixteen blocks, one in each lane.
inline void rotate_columns(F (&columns)[kBlockCols]) {
  for (int distance = 1; distance < kBlockCols; distance *= 2) {
    for (int k = 0; k < kBlockCols; ++k) {
      if (k & distance) continue;
      const F a = columns[k], b = columns[k + distance];
      columns[k] = a + b;
      columns[k + distance] = a - b;
    }
  }
}

}  // namespace
}  // namespace lb
