// Defines vectors of sixteen floats (F) or integers (I) for the instruction set being compiled, and the math
// built on them.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#if defined(LB_LEVEL_avx512_vnni)
#include "avx512.h"
#elif defined(LB_LEVEL_avx2) || defined(LB_LEVEL_avx_vnni)
#include "avx2.h"
#else
#include "portable.h"
#endif

namespace lb {
namespace {

constexpr int kLanes = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kMaxF16 = 65504;

template <int kValue>
using Int = std::integral_constant<int, kValue>;

template <class Body, int... kIndex>
LB_INLINE void unroll(Body& body, std::integer_sequence<int, kIndex...>) {
  (body(Int<kIndex>()), ...);
}
// Calls body(0) ... body(kCount - 1) with compile-time indices, so that arrays of vectors stay in registers.
template <int kCount, class Body>
LB_INLINE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, kCount>());
}

// Calls body(count) with `count`, which lies in 1..kMost, as a compile-time constant.
template <int kMost, class Body>
LB_INLINE void with_count(i64 count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(Int<kMost>());
}

LB_INLINE F zeros() { return splat(0); }
LB_INLINE F operator*(F a, float b) { return a * splat(b); }
LB_INLINE F operator+(F a, float b) { return a + splat(b); }
LB_INLINE I operator&(I a, int b) { return a & splat_int(b); }
LB_INLINE F abs(F a) { return from_bits(bits(a) & 0x7fffffff); }
LB_INLINE F with_sign(F magnitude, F sign) { return from_bits(bits(magnitude) | (bits(sign) & INT32_MIN)); }
// A NaN stays a NaN.
LB_INLINE F clamp(F a, float low, float high) { return min(splat(high), max(splat(low), a)); }
// Returns 1 / a, or 0 where that would overflow.
LB_INLINE F inverse(F a) { return if_less(abs(a), splat(1e-36f), zeros(), splat(1) / a); }
LB_INLINE float inverse(float a) { return std::fabs(a) < 1e-36f ? 0 : 1 / a; }
LB_INLINE float sum_of(F a) {
  return reduce(a, [](F x, F y) LB_LAMBDA { return x + y; });
}
LB_INLINE float max_of(F a) {
  return reduce(a, [](F x, F y) LB_LAMBDA { return max(x, y); });
}

// Reduces kCount vectors to one, in which lane i has a part of vectors[i / kLanesEach % kCount]. That takes a
// quarter of the work of reducing each by itself.
template <int kCount, int kLanesEach, int kFirst = 0, int kStep = 1, class Op>
LB_INLINE F fold(const F* vectors, Op op) {
  if constexpr (kStep == kCount) {
    return load(reinterpret_cast<const float*>(
        vectors + kFirst));  // gcc would copy a whole F in narrow pieces, which stalls its next load.
  } else {
    constexpr int kDistance = kStep * kLanesEach;
    const F a = fold<kCount, kLanesEach, kFirst, 2 * kStep>(vectors, op),
            b = fold<kCount, kLanesEach, kFirst + kStep, 2 * kStep>(vectors, op);
    return op(blend<kDistance>(a, b), swap_lanes<kDistance>(blend<kDistance>(b, a)));
  }
}
template <int kCount, int kLanesEach>
LB_INLINE F fold_sums(const F* vectors) {
  return fold<kCount, kLanesEach>(vectors, [](F x, F y) LB_LAMBDA { return x + y; });
}
// Lane i gets the sum, or the largest, of the lanes of vectors[i].
LB_INLINE F sum_of_each(const F* vectors) { return fold_sums<kLanes, 1>(vectors); }
LB_INLINE F max_of_each(const F* vectors) {
  return fold<kLanes, 1>(vectors, [](F x, F y) LB_LAMBDA { return max(x, y); });
}

LB_INLINE F lane_indices() {
  static constexpr float kIndices[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices);
}
// Returns `a` in the first `count` lanes and `rest` in the others.
LB_INLINE F first_lanes(F a, i64 count, F rest) {
  return if_less(lane_indices(), splat(float(count)), a, rest);
}

LB_INLINE I splat_word(const void* p) {
  int word;
  std::memcpy(&word, p, sizeof word);
  return splat_int(word);
}

LB_INLINE F load_bf16(const void* p) { return from_bits(shift_left(load_u16(p), 16)); }
LB_INLINE void store_bf16(void* p, F a) {
  const I word = bits(a), rounded = word + splat_int(0x7fff) + (shift_right(word, 16) & 1);
  // Rounding could carry a NaN's payload into its sign.
  const F special = from_bits(bits(a + 0.f) & ~0xffff);
  store_i16(p, shift_right(bits(if_less(abs(a), splat(kInfinity), from_bits(rounded), special)), 16));
}
LB_INLINE F rounded_to_f16(F a) {
  std::uint16_t halves[kLanes];
  store_f16(halves, a);
  return load_f16(halves);
}

// Reads sixteen rows from row(i), and passes their sixteen columns to column(i, vector).
template <class Row, class Column>
LB_INLINE void transpose(Row row, Column column) {
#if defined(LB_LEVEL_avx2) || defined(LB_LEVEL_avx_vnni)
  // Four blocks of eight by eight, each of which fits the registers.
  F rows[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = row(i);
  unroll<2>([&](auto half) LB_LAMBDA {
    __m256 blocks[kLanes];
    unroll<2>([&](auto block) LB_LAMBDA {
      unroll<8>([&](auto i) LB_LAMBDA {
        const F& whole = rows[8 * block + i];
        blocks[8 * block + i] = half ? whole.hi : whole.lo;
      });
      transpose_block(blocks + 8 * block);
    });
    unroll<8>([&](auto i) LB_LAMBDA { column(8 * half + i, F{blocks[i], blocks[8 + i]}); });
  });
#else
  F a[kLanes], b[kLanes];
  auto deal = [](const F* from, F* to) LB_LAMBDA {
    for (int i = 0; i < 8; ++i) {
      to[i] = evens(from[2 * i], from[2 * i + 1]);
      to[i + 8] = odds(from[2 * i], from[2 * i + 1]);
    }
  };
  for (int i = 0; i < kLanes; ++i) a[i] = row(i);
  for (int round = 0; round < 2; ++round) {
    deal(a, b);
    deal(b, a);
  }
  for (int i = 0; i < kLanes; ++i) column(i, a[i]);
#endif
}

// Adding this rounds a float to a whole number n, and leaves the exponent field of 2^n in the low bits.
constexpr float kExponentShift = (3 << 22) + 127;

// The relative error of exp is under 3e-7. The result is exactly 0 below -87, which avoids subnormals and
// gives masked scores no weight.
LB_INLINE F exp(F x) {
  const F bounded = clamp(x, -87.f, 88.f);
  const F shifted = fma(bounded, splat(1.44269504f), splat(kExponentShift)), n = shifted + -kExponentShift;
  const F r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  F p = fma(r, splat(1 / 720.f), splat(1 / 120.f));
  p = fma(p, r, splat(1 / 24.f));
  p = fma(p, r, splat(1 / 6.f));
  p = fma(p, r, splat(0.5f));
  p = fma(p, r, splat(1));
  p = fma(p, r, splat(1));
  return if_less(x, splat(-87.f), zeros(), p * from_bits(shift_left(bits(shifted), 23)));
}

// A cheaper exp for softmax, where x is at most 0. Its relative error is under 3e-7 + 1e-7 * |x|.
LB_INLINE F exp_of_negative(F x) {
  const F bounded = max(splat(-88.f), x);  // Its exponent field is 0, and so is the result.
  const F shifted = fma(bounded, splat(1.44269504f), splat(kExponentShift));
  const F r = fma(shifted + -kExponentShift, splat(-0.693147181f), bounded);
  F p = fma(r, splat(0.00829030621f), splat(0.0418979761f));
  p = fma(p, r, splat(0.166676366f));
  p = fma(p, r, splat(0.499991492f));
  p = fma(p, r, splat(0.999999707f));
  return fma(p, r, splat(1)) * from_bits(shift_left(bits(shifted), 23));
}

LB_INLINE F tanh(F x) {
  // Near zero, 1 - e loses precision to cancellation, so the series is more accurate there.
  const F e = exp(abs(x) * -2.f), square = x * x;
  const F series = fma(fma(square, splat(2 / 15.f), splat(-1 / 3.f)) * square, x, x);
  return if_less(square, splat(0.01f), series, with_sign((splat(1) - e) / (e + 1.f), x));
}

}  // namespace
}  // namespace lb
