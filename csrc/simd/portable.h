// Implements sixteen lanes in plain C++, for any little-endian processor. This file defines each operation.
#pragma once

#include <cmath>
#include <cstring>

#include "../api.h"

namespace lb {
namespace {

constexpr bool kManyRegisters = false;
constexpr bool kFmaRoundsOnce = false;

struct F {
  float v[16];
};
struct I {
  std::uint32_t v[16];
};

template <class Vector, class Lane>
inline Vector lanes(Lane lane) {
  Vector out;
  for (int i = 0; i < 16; ++i) out.v[i] = lane(i);
  return out;
}

template <class To>
inline To read_as(const void* p, int index = 0) {
  To value;
  std::memcpy(&value, static_cast<const u8*>(p) + index * sizeof(To), sizeof(To));
  return value;
}

inline float half_to_float(std::uint32_t half) {
  const std::uint32_t magnitude = half & 0x7fff;
  const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const float value = magnitude < 0x400 ? float(magnitude) * 0x1p-24f : read_as<float>(&normal);
  return half & 0x8000 ? -value : value;
}

inline std::uint16_t float_to_half(float x) {
  const std::uint32_t word = read_as<std::uint32_t>(&x), magnitude = word & 0x7fffffff;
  std::uint32_t half;
  if (magnitude > 0x7f800000) {
    half = 0x7e00;
  } else if (magnitude >= 0x477ff000) {
    half = 0x7c00;
  } else if (magnitude < 0x38800000) {
    half = std::uint32_t(std::nearbyint(std::fabs(x) * 0x1p24f));
  } else {
    half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return std::uint16_t(half | (word >> 16 & 0x8000));
}

inline F splat(float x) {
  return lanes<F>([&](int) { return x; });
}
inline I splat_int(int x) {
  return lanes<I>([&](int) { return x; });
}
inline F load(const float* p) { return read_as<F>(p); }
inline I load_int(const void* p) { return read_as<I>(p); }
inline I load_u16(const void* p) {
  return lanes<I>([&](int i) { return read_as<std::uint16_t>(p, i); });
}
inline I load_i8(const void* p) {
  return lanes<I>([&](int i) { return read_as<std::int8_t>(p, i); });
}
// Loads eight bytes into both halves of the vector.
inline I load_i8_twice(const void* p) {
  return lanes<I>([&](int i) { return read_as<std::int8_t>(p, i % 8); });
}
// Loads the first 2 * pairs fp16 values. The other lanes are zero, and their memory is not read.
inline F load_f16_pairs(const void* p, int pairs) {
  return lanes<F>([&](int i) { return i < 2 * pairs ? half_to_float(read_as<std::uint16_t>(p, i)) : 0.f; });
}
inline F load_f16(const void* p) { return load_f16_pairs(p, 8); }
// Sign-extends each byte, then shifts and masks it into the bits of an fp16.
template <int kShift, int kMask>
inline F load_i8_as_f16(const void* p) {
  const I bytes = load_i8(p);
  return lanes<F>([&](int i) { return half_to_float(bytes.v[i] << kShift & kMask); });
}

template <class Narrow, class Lane>
inline void store_lanes(void* p, Lane lane) {
  Narrow out[16];
  for (int i = 0; i < 16; ++i) out[i] = Narrow(lane(i));
  std::memcpy(p, out, sizeof out);
}
inline void store(float* p, F a) { std::memcpy(p, &a, sizeof a); }
inline void store_int(void* p, I a) { std::memcpy(p, &a, sizeof a); }
inline void store_f16(void* p, F a) {
  store_lanes<std::uint16_t>(p, [&](int i) { return float_to_half(a.v[i]); });
}
// The narrowing stores expect signed values that fit.
inline void store_i16(void* p, I a) {
  store_lanes<std::uint16_t>(p, [&](int i) { return a.v[i]; });
}
inline void store_i8(void* p, I a) {
  store_lanes<u8>(p, [&](int i) { return a.v[i]; });
}

inline F operator+(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] + b.v[i]; });
}
inline F operator-(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] - b.v[i]; });
}
inline F operator*(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] * b.v[i]; });
}
inline F operator/(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] / b.v[i]; });
}
inline F fma(F a, F b, F c) { return a * b + c; }
inline F if_less(F a, F b, F yes, F no) {
  return lanes<F>([&](int i) { return a.v[i] < b.v[i] ? yes.v[i] : no.v[i]; });
}
// As on x86, `min` and `max` give their second argument when either is NaN.
inline F min(F a, F b) { return if_less(a, b, a, b); }
inline F max(F a, F b) { return if_less(b, a, a, b); }
inline F sqrt(F a) {
  return lanes<F>([&](int i) { return std::sqrt(a.v[i]); });
}
inline F round(F a) {
  return lanes<F>([&](int i) { return std::rint(a.v[i]); });
}
inline I truncate(F a) {
  return lanes<I>([&](int i) { return std::fabs(a.v[i]) < 0x1p31f ? std::int32_t(a.v[i]) : INT32_MIN; });
}
inline F to_float(I a) {
  return lanes<F>([&](int i) { return float(std::int32_t(a.v[i])); });
}
inline I bits(F a) { return read_as<I>(&a); }
inline F from_bits(I a) { return read_as<F>(&a); }

// `evens` and `odds` return the even or odd lanes of `a`, followed by those of `b`.
inline F evens(F a, F b) {
  return lanes<F>([&](int i) { return (i < 8 ? a : b).v[2 * i % 16]; });
}
inline F odds(F a, F b) {
  return lanes<F>([&](int i) { return (i < 8 ? a : b).v[2 * i % 16 + 1]; });
}
// Lane i gets the value of lane i XOR kDistance, which is 1, 2, 4 or 8.
template <int kDistance>
inline F swap_lanes(F a) {
  return lanes<F>([&](int i) { return a.v[i ^ kDistance]; });
}
// Lane i is that of `b` if i has the bit kDistance, and that of `a` otherwise.
template <int kDistance>
inline F blend(F a, F b) {
  return lanes<F>([&](int i) { return (i & kDistance ? b : a).v[i]; });
}
template <class Op>
inline float reduce(F a, Op op) {
  for (int step = 8; step; step /= 2) a = op(a, lanes<F>([&](int i) { return a.v[i ^ step]; }));
  return a.v[0];
}

inline I operator+(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] + b.v[i]; });
}
inline I operator-(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] - b.v[i]; });
}
inline I operator&(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] & b.v[i]; });
}
inline I operator|(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] | b.v[i]; });
}
inline I shift_left(I a, int n) {
  return lanes<I>([&](int i) { return a.v[i] << n; });
}
inline I shift_left(I a, I n) {
  return lanes<I>([&](int i) { return a.v[i] << n.v[i]; });
}
// The shift is arithmetic: it copies the sign bit.
inline I shift_right(I a, int n) {
  return lanes<I>([&](int i) { return std::int32_t(a.v[i]) >> n; });
}

template <class Byte>
inline I each_byte(Byte byte) {
  u8 out[64];
  for (int i = 0; i < 64; ++i) out[i] = u8(byte(i));
  return load_int(out);
}
// Each of the 64 bytes picks one of sixteen entries by its low nibble, or 0 if its top bit is set.
inline I bytes_lookup(const u8* table, I index) {
  return each_byte([&](int i) {
    const u8 byte = read_as<u8>(&index, i);
    return byte & 0x80 ? 0 : table[byte & 15];
  });
}

// Even and odd bytes are multiplied as 16-bit words, because compilers vectorise that form.
LB_NOINLINE void add_products(I& sum, const I& codes, std::uint32_t x) {
  std::uint16_t words[32], activations[32], even[32], odd[32];
  const I repeated = splat_int(int(x));
  std::memcpy(words, &codes, sizeof words);
  std::memcpy(activations, &repeated, sizeof activations);
  for (int i = 0; i < 32; ++i) {
    even[i] = std::uint16_t((words[i] & 255) * (std::int16_t(activations[i] << 8) >> 8));
    odd[i] = std::uint16_t((words[i] >> 8) * (std::int16_t(activations[i]) >> 8));
  }
  const I a = load_int(even), b = load_int(odd);
  for (int i = 0; i < 16; ++i)
    sum.v[i] += (std::int32_t(a.v[i]) >> 16) + (std::int32_t(a.v[i] << 16) >> 16) +
                (std::int32_t(b.v[i]) >> 16) + (std::int32_t(b.v[i] << 16) >> 16);
}

// This is true where codes above 128 need `add_flipped`, which kernels/rounding.h explains.
constexpr bool kBytesSaturate = false;
// The tokens in a tile of `Dot`s. Their integer sums fit in the registers.
constexpr int kDotTokens = 4;
// Returns the largest code that `Dot` handles in the same way as `max_code`.
constexpr int dot_class(int) { return 255; }

// Each lane sums the products of its four unsigned codes with four signed activations, the same in every
// lane, for groups 0 to 7 in order. `offset` is -zero * (sum of the activations).
template <int kMaxCode>
struct Dot {
  I sum;
  void start(int offset) { sum = splat_int(offset); }
  template <int kGroup>
  void add(I codes, I x) {
    add_products(sum, codes, x.v[0]);
  }
  I total() const { return sum; }
};

// A `Dot` for codes within 32 of their zero point. One half of its columns are the first two of every group,
// and the other the last two. In each half the activations' sizes must sum to at most 1023. Where bytes
// saturate, `offset` is an int16 for each half.
using NarrowDot = Dot<64>;

}  // namespace
}  // namespace lb
