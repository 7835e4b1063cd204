// A grid is the set of values that a format can hold before scaling. It finds the value nearest to a number,
// and that value's code.
#pragma once

#include "codecs.h"

namespace lb {
namespace {

// A block's largest weight maps near kPeak. The search tries kCandidates multiples of that mapping, which
// start at kFirst, lie kStep apart and include 1. ipex_lowbit/formats/ uses the same figures.
template <class Codec>
struct Grid;

template <int kBits, bool kMinimum>
struct Grid<Uniform<kBits, kMinimum>> {
  static constexpr float kLow = -Uniform<kBits, kMinimum>::kZero, kHigh = kLow + (1 << kBits) - 1;
  static constexpr float kPeak = kMinimum ? kHigh : kLow;
  static constexpr int kCandidates = 16;
  static constexpr float kStep = 0.32f / (1 << kBits),
                         kFirst = 1 - 6 * kStep;  // The step is the same fraction of a code at any width.
  static LB_INLINE F nearest(F x) { return round(clamp(x, kLow, kHigh)); }
  static LB_INLINE I code(F value) { return truncate(value + -kLow); }
};

// SmallFloat rounds to a float type with kMantissa bits whose smallest normal number is 2^kMinExponent.
template <int kMantissa, int kMinExponent>
struct SmallFloat {
  static constexpr int kCandidates = 16;
  static constexpr float kStep = 0.02f, kFirst = 0.8f;

  static LB_INLINE F power_of_two(int exponent) { return from_bits(splat_int((127 + exponent) << 23)); }
  // Rounds by adding and then subtracting a number whose last bit is worth one step.
  static LB_INLINE F nearest_within(F x, float peak) {
    x = clamp(x, -peak, peak);
    const F binade = max(from_bits(bits(x) & 0x7f800000), power_of_two(kMinExponent));
    const F shifter = binade * (1.5f * (1 << (23 - kMantissa)));
    return (x + shifter) - shifter;
  }
  static LB_INLINE F magnitude_code(F value) {
    const F size = abs(value);
    const I normal = shift_right(bits(size), 23 - kMantissa) - splat_int((126 + kMinExponent) << kMantissa);
    return if_less(size, power_of_two(kMinExponent), size * power_of_two(kMantissa - kMinExponent),
                   to_float(normal));
  }
  static LB_INLINE I signed_code(F value, float sign_bit) {
    return truncate(magnitude_code(value) + if_less(value, zeros(), splat(sign_bit), zeros()));
  }
};

template <>
struct Grid<Fp4> : SmallFloat<1, 0> {
  static constexpr float kPeak = 6;
  static LB_INLINE F nearest(F x) { return nearest_within(x, kPeak); }
  static LB_INLINE I code(F value) { return signed_code(value, 8); }
};

template <>
struct Grid<Fp6> : SmallFloat<3, 0> {
  static constexpr float kPeak = 7.5f;
  static LB_INLINE F nearest(F x) { return nearest_within(x, kPeak); }
  static LB_INLINE I code(F value) { return truncate(with_sign(magnitude_code(value), value) + 32.f); }
};

// Both fp8 types peak at 1.75, which is the largest E4M3 value as load_fp8 reads it. That keeps the scales
// well inside fp16's range. The code is a signed byte.
template <int kExponentBits>
struct Grid<Fp8<kExponentBits>> : SmallFloat<7 - kExponentBits, -14> {
  using Base = SmallFloat<7 - kExponentBits, -14>;
  static constexpr float kPeak = 1.75f;
  static LB_INLINE F nearest(F x) { return Base::nearest_within(x, kPeak); }
  static LB_INLINE I code(F value) { return Base::signed_code(value, -128); }
};

// The NF4 code book is from Dettmers et al., "QLoRA" (2023).
template <>
struct Grid<Nf4> {
  static constexpr float kValues[16] = {-1.0f,          -0.6961928010f, -0.5250730515f, -0.3949174881f,
                                        -0.2844413817f, -0.1847734302f, -0.0910500363f, 0.0f,
                                        0.0795802996f,  0.1609302014f,  0.2461123019f,  0.3379152417f,
                                        0.4407098293f,  0.5626170039f,  0.7229568362f,  1.0f};
  static constexpr float kPeak = 1, kStep = 0.03f, kFirst = 0.85f;
  static constexpr int kCandidates = 12;

  template <class Entry>
  static LB_INLINE F pick(F x, Entry entry) {
    F out = splat(entry(0));
    for (int i = 1; i < 16; ++i)
      out = if_less(splat((kValues[i - 1] + kValues[i]) / 2), x, splat(entry(i)), out);
    return out;
  }
  static LB_INLINE F nearest(F x) {
    return pick(x, [](int i) { return kValues[i]; });
  }
  static LB_INLINE I code(F value) {
    return truncate(pick(value, [](int i) { return float(i); }));
  }
};

// A TableGrid has the whole numbers of a rising table, and finds the nearest by halving. A tie goes down.
template <class Values, int kCodeBits>
struct TableGrid {
  static constexpr int kLast = (1 << kCodeBits) - 1;
  static constexpr float kLow = Values::kTable[0] - Values::kZero,
                         kHigh = Values::kTable[kLast] - Values::kZero;

  static LB_INLINE I entry(I code) { return bytes_lookup(Values::kTable, code) & 255; }
  static LB_INLINE F value(I code) { return to_float(entry(code)) + float(-Values::kZero); }
  static LB_INLINE I code(F x) {
    // The middles between neighbours are multiples of 1/2. So they compare with x as their doubles do with
    // the ceiling of 2x, and the sign of a difference of whole numbers gives each bit.
    const F doubled = (clamp(x, kLow, kHigh) + float(Values::kZero)) * 2.f, near = round(doubled);
    const I ceiling = truncate(if_less(near, doubled, near + 1.f, near));
    I found = splat_int(0);
    unroll<kCodeBits>([&](auto level) LB_LAMBDA {
      constexpr int kBit = 1 << (kCodeBits - 1 - decltype(level)::value);
      const I middle = entry(found + splat_int(kBit)) + entry(found + splat_int(kBit - 1));
      found = found | (shift_right(middle - ceiling, 31) & kBit);
    });
    return found;
  }
  static LB_INLINE F nearest(F x) { return value(code(x)); }
};

template <>
struct Grid<Iq4Nl> : TableGrid<Iq4Values, 4> {
  static constexpr float kPeak = kLow, kStep = 0.02f, kFirst = 0.8f;
  static constexpr int kCandidates = 16;
};

// The rotated formats map a block's largest weight to each end of the grid. They try kCandidates scale bytes
// in a row for each, from kFirst after the nearest on.
template <>
struct Grid<Rot4> : TableGrid<Rot4Values, 4> {
  static constexpr int kFirst = -2, kCandidates = 6;
};

template <>
struct Grid<Rot3> : TableGrid<Rot3Values, 3> {
  static constexpr int kFirst = -6, kCandidates = 10;
};

}  // namespace
}  // namespace lb
