// Implements sixteen lanes in two AVX2 registers. simd/portable.h says what each operation means.
#pragma once

#include "../api.h"

namespace lb {
namespace {

constexpr bool kManyRegisters = false;
constexpr bool kFmaRoundsOnce = true;

struct F {
  __m256 lo, hi;
};
struct I {
  __m256i lo, hi;
};

LB_INLINE __m128i load64(const void* p, int index = 0) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(static_cast<const u8*>(p) + 8 * index));
}
LB_INLINE __m128i load128(const void* p, int index = 0) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p) + index);
}
LB_INLINE F widen_f16(__m256i halves) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
LB_INLINE __m256i narrow_to_i16(I a) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(a.lo, a.hi), 0xd8);
}

LB_INLINE F splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
LB_INLINE I splat_int(int x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
LB_INLINE F load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
LB_INLINE I load_int(const void* p) {
  auto* halves = static_cast<const __m256i*>(p);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}
LB_INLINE F load_f16(const void* p) { return {_mm256_cvtph_ps(load128(p)), _mm256_cvtph_ps(load128(p, 1))}; }
LB_INLINE I load_u16(const void* p) {
  return {_mm256_cvtepu16_epi32(load128(p)), _mm256_cvtepu16_epi32(load128(p, 1))};
}
LB_INLINE I load_i8(const void* p) {
  return {_mm256_cvtepi8_epi32(load64(p)), _mm256_cvtepi8_epi32(load64(p, 1))};
}
LB_INLINE I load_i8_twice(const void* p) {
  const __m256i half = _mm256_cvtepi8_epi32(load64(p));
  return {half, half};
}
template <int kShift, int kMask>
LB_INLINE F load_i8_as_f16(const void* p) {
  __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(p)), kShift);
  if constexpr (kMask != 0xffff) bits = _mm256_and_si256(bits, _mm256_set1_epi16(short(kMask)));
  return widen_f16(bits);
}
LB_INLINE F load_f16_pairs(const void* p, int pairs) {
  __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(pairs), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return widen_f16(_mm256_maskload_epi32(static_cast<const int*>(p), wanted));
}

LB_INLINE void store(float* p, F a) {
  _mm256_storeu_ps(p, a.lo);
  _mm256_storeu_ps(p + 8, a.hi);
}
LB_INLINE void store_int(void* p, I a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), a.lo);
  _mm256_storeu_si256(static_cast<__m256i*>(p) + 1, a.hi);
}
LB_INLINE void store_f16(void* p, F a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm256_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(static_cast<__m128i*>(p) + 1, _mm256_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT));
}
LB_INLINE void store_i16(void* p, I a) { _mm256_storeu_si256(static_cast<__m256i*>(p), narrow_to_i16(a)); }
LB_INLINE void store_i8(void* p, I a) {
  const __m256i words = narrow_to_i16(a);
  _mm_storeu_si128(static_cast<__m128i*>(p),
                   _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

#define LB_BINARY(Type, name, op) \
  LB_INLINE Type name(Type a, Type b) { return {op(a.lo, b.lo), op(a.hi, b.hi)}; }
LB_BINARY(F, operator+, _mm256_add_ps)
LB_BINARY(F, operator-, _mm256_sub_ps)
LB_BINARY(F, operator*, _mm256_mul_ps)
LB_BINARY(F, operator/, _mm256_div_ps)
LB_BINARY(F, min, _mm256_min_ps)
LB_BINARY(F, max, _mm256_max_ps)
LB_BINARY(I, operator+, _mm256_add_epi32)
LB_BINARY(I, operator-, _mm256_sub_epi32)
LB_BINARY(I, operator&, _mm256_and_si256)
LB_BINARY(I, operator|, _mm256_or_si256)
LB_BINARY(I, shift_left, _mm256_sllv_epi32)
#undef LB_BINARY

LB_INLINE F fma(F a, F b, F c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
LB_INLINE F sqrt(F a) { return {_mm256_sqrt_ps(a.lo), _mm256_sqrt_ps(a.hi)}; }
LB_INLINE F round(F a) {
  return {_mm256_round_ps(a.lo, _MM_FROUND_TO_NEAREST_INT), _mm256_round_ps(a.hi, _MM_FROUND_TO_NEAREST_INT)};
}
LB_INLINE F if_less(F a, F b, F yes, F no) {
  return {_mm256_blendv_ps(no.lo, yes.lo, _mm256_cmp_ps(a.lo, b.lo, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.hi, yes.hi, _mm256_cmp_ps(a.hi, b.hi, _CMP_LT_OQ))};
}
LB_INLINE I truncate(F a) { return {_mm256_cvttps_epi32(a.lo), _mm256_cvttps_epi32(a.hi)}; }
LB_INLINE F to_float(I a) { return {_mm256_cvtepi32_ps(a.lo), _mm256_cvtepi32_ps(a.hi)}; }
LB_INLINE I bits(F a) { return {_mm256_castps_si256(a.lo), _mm256_castps_si256(a.hi)}; }
LB_INLINE F from_bits(I a) { return {_mm256_castsi256_ps(a.lo), _mm256_castsi256_ps(a.hi)}; }

template <int kPattern>
LB_INLINE __m256 every_other(F a) {
  const __m256d pairs = _mm256_castps_pd(_mm256_shuffle_ps(a.lo, a.hi, kPattern));
  return _mm256_castpd_ps(_mm256_permute4x64_pd(pairs, 0xd8));
}
LB_INLINE F evens(F a, F b) { return {every_other<0x88>(a), every_other<0x88>(b)}; }
LB_INLINE F odds(F a, F b) { return {every_other<0xdd>(a), every_other<0xdd>(b)}; }
template <int kDistance>
LB_INLINE F swap_lanes(F a) {
  if constexpr (kDistance == 8) return {a.hi, a.lo};
  if constexpr (kDistance == 4)
    return {_mm256_permute2f128_ps(a.lo, a.lo, 1), _mm256_permute2f128_ps(a.hi, a.hi, 1)};
  constexpr int kPattern = kDistance == 1 ? 0xb1 : 0x4e;
  return {_mm256_shuffle_ps(a.lo, a.lo, kPattern), _mm256_shuffle_ps(a.hi, a.hi, kPattern)};
}
template <int kDistance>
LB_INLINE F blend(F a, F b) {
  if constexpr (kDistance == 8) return {a.lo, b.hi};
  constexpr int kMask = kDistance == 1 ? 0xaa : kDistance == 2 ? 0xcc : 0xf0;
  return {_mm256_blend_ps(a.lo, b.lo, kMask), _mm256_blend_ps(a.hi, b.hi, kMask)};
}
// Transposes eight registers in place.
LB_INLINE void transpose_block(__m256* rows) {
  auto quads = [&](const __m256* four, __m256* out) LB_LAMBDA {
    const __m256 a = _mm256_unpacklo_ps(four[0], four[1]), b = _mm256_unpacklo_ps(four[2], four[3]);
    const __m256 c = _mm256_unpackhi_ps(four[0], four[1]), d = _mm256_unpackhi_ps(four[2], four[3]);
    out[0] = _mm256_shuffle_ps(a, b, 0x44);
    out[1] = _mm256_shuffle_ps(a, b, 0xee);
    out[2] = _mm256_shuffle_ps(c, d, 0x44);
    out[3] = _mm256_shuffle_ps(c, d, 0xee);
  };
  __m256 upper[4], lower[4];
  quads(rows, upper);
  quads(rows + 4, lower);
  auto join = [&](int i) LB_LAMBDA {
    rows[i] = _mm256_permute2f128_ps(upper[i], lower[i], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(upper[i], lower[i], 0x31);
  };
  join(0), join(1), join(2), join(3);
}
template <class Op>
LB_INLINE float reduce(F a, Op op) {
  auto half = [&](__m256 x, __m256 y) LB_LAMBDA { return op(F{x, x}, F{y, y}).lo; };
  __m256 v = half(a.lo, a.hi);
  v = half(v, _mm256_permute2f128_ps(v, v, 1));
  v = half(v, _mm256_shuffle_ps(v, v, 0x4e));
  return _mm256_cvtss_f32(half(v, _mm256_shuffle_ps(v, v, 0xb1)));
}

LB_INLINE I shift_left(I a, int n) { return {_mm256_slli_epi32(a.lo, n), _mm256_slli_epi32(a.hi, n)}; }
LB_INLINE I shift_right(I a, int n) { return {_mm256_srai_epi32(a.lo, n), _mm256_srai_epi32(a.hi, n)}; }
LB_INLINE I bytes_lookup(const u8* table, I index) {
  const __m256i entries = _mm256_broadcastsi128_si256(load128(table));
  return {_mm256_shuffle_epi8(entries, index.lo), _mm256_shuffle_epi8(entries, index.hi)};
}

#if defined(LB_LEVEL_avx_vnni)

constexpr bool kBytesSaturate = false;
constexpr int kDotTokens = 6;
constexpr int dot_class(int) { return 255; }

template <int kMaxCode>
struct Dot {
  I sum;
  LB_INLINE void start(int offset) { sum = splat_int(offset); }
  template <int kGroup>
  LB_INLINE void add(I codes, I x) {
    sum = {_mm256_dpbusd_avx_epi32(sum.lo, codes.lo, x.lo), _mm256_dpbusd_avx_epi32(sum.hi, codes.hi, x.hi)};
  }
  LB_INLINE I total() const { return sum; }
};

using NarrowDot = Dot<64>;

#else

constexpr bool kBytesSaturate = true;
constexpr int kDotTokens = 4;
constexpr int dot_class(int max_code) {
  return max_code <= 16 ? 16 : max_code <= 32 ? 32 : max_code <= 64 ? 64 : max_code <= 128 ? 128 : 255;
}

// A maddubs result is at most 2 * kMaxCode * 127, so eight of them fit in int16 for 4-bit codes, four for
// 5-bit ones and two for 6-bit ones. Full-byte codes could saturate a single result, so they are passed as
// the signed operand, and the activations' magnitudes as the unsigned one.
template <int kMaxCode>
struct Dot {
  static constexpr int kRun = kMaxCode <= 16 ? 8 : kMaxCode <= 32 ? 4 : kMaxCode <= 64 ? 2 : 1;
  I sum, run;

  LB_INLINE void start(int offset) { sum = splat_int(offset); }
  template <int kGroup>
  LB_INLINE void add(I magnitudes, I signed_bytes) {
    add_half<kGroup>(sum.lo, run.lo, magnitudes.lo, signed_bytes.lo);
    add_half<kGroup>(sum.hi, run.hi, magnitudes.hi, signed_bytes.hi);
  }
  template <int kGroup>
  LB_INLINE void add_flipped(I codes, I magnitudes, I flips) {
    add<kGroup>(magnitudes, {_mm256_xor_si256(codes.lo, flips.lo), _mm256_xor_si256(codes.hi, flips.hi)});
  }
  LB_INLINE I total() const { return sum; }

  template <int kGroup>
  static LB_INLINE void add_half(__m256i& sum, __m256i& run, __m256i magnitudes, __m256i signed_bytes) {
    __m256i pairs = _mm256_maddubs_epi16(magnitudes, signed_bytes);
    if constexpr (kGroup % kRun != 0) pairs = _mm256_add_epi16(run, pairs);
    if constexpr (kGroup % kRun == kRun - 1) {
      __m256i widened = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      LB_PIN(widened);
      sum = widened;
    } else {
      LB_PIN(pairs);
      run = pairs;
    }
  }
};

// The int16 sums start from their offsets and may wrap around on the way. Each ends as a sum of products of
// centred codes and activations, which is at most 32 * 1023 = 32736, so a whole block stays in int16.
struct NarrowDot {
  I run;

  LB_INLINE void start(int offsets) { run = splat_int(offsets); }
  template <int kGroup>
  LB_INLINE void add(I codes, I x) {
    add_half(run.lo, codes.lo, x.lo);
    add_half(run.hi, codes.hi, x.hi);
  }
  LB_INLINE I total() const {
    const __m256i ones = _mm256_set1_epi16(1);
    return {_mm256_madd_epi16(run.lo, ones), _mm256_madd_epi16(run.hi, ones)};
  }

  static LB_INLINE void add_half(__m256i& run, __m256i codes, __m256i x) {
    __m256i pairs = _mm256_add_epi16(run, _mm256_maddubs_epi16(codes, x));
    LB_PIN(pairs);
    run = pairs;
  }
};

#endif

}  // namespace
}  // namespace lb
