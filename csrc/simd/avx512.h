// Implements sixteen lanes in one AVX-512 register. simd/portable.h says what each operation means.
#pragma once

#include "../api.h"

namespace lb {
namespace {

constexpr bool kManyRegisters = true;
constexpr bool kFmaRoundsOnce = true;

struct F {
  __m512 v;
};
struct I {
  __m512i v;
};

LB_INLINE __m128i load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
LB_INLINE __m256i load256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

LB_INLINE F splat(float x) { return {_mm512_set1_ps(x)}; }
LB_INLINE I splat_int(int x) { return {_mm512_set1_epi32(x)}; }
LB_INLINE F load(const float* p) { return {_mm512_loadu_ps(p)}; }
LB_INLINE I load_int(const void* p) { return {_mm512_loadu_si512(p)}; }
LB_INLINE F load_f16(const void* p) { return {_mm512_cvtph_ps(load256(p))}; }
LB_INLINE I load_u16(const void* p) { return {_mm512_cvtepu16_epi32(load256(p))}; }
LB_INLINE I load_i8(const void* p) { return {_mm512_cvtepi8_epi32(load128(p))}; }
LB_INLINE I load_i8_twice(const void* p) {
  return {_mm512_cvtepi8_epi32(_mm_broadcastq_epi64(_mm_loadl_epi64(static_cast<const __m128i*>(p))))};
}
template <int kShift, int kMask>
LB_INLINE F load_i8_as_f16(const void* p) {
  __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(p)), kShift);
  if constexpr (kMask != 0xffff) bits = _mm256_and_si256(bits, _mm256_set1_epi16(short(kMask)));
  return {_mm512_cvtph_ps(bits)};
}
LB_INLINE F load_f16_pairs(const void* p, int pairs) {
  __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(pairs), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return {_mm512_cvtph_ps(_mm256_maskload_epi32(static_cast<const int*>(p), wanted))};
}

LB_INLINE void store(float* p, F a) { _mm512_storeu_ps(p, a.v); }
LB_INLINE void store_int(void* p, I a) { _mm512_storeu_si512(p, a.v); }
#if defined(LB_EMULATE)  // SIMDe has the narrowing conversions at 256 bits only.
LB_INLINE void store_f16(void* p, F a) {
  const float* lanes = reinterpret_cast<const float*>(&a);
  for (int h = 0; h < 2; ++h)
    _mm_storeu_si128(static_cast<__m128i*>(p) + h, _mm256_cvtps_ph(_mm256_loadu_ps(lanes + 8 * h), 0));
}
LB_INLINE void store_i16(void* p, I a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtsepi32_epi16(a.v));
}
#else
LB_INLINE void store_f16(void* p, F a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}
LB_INLINE void store_i16(void* p, I a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtepi32_epi16(a.v));
}
#endif
LB_INLINE void store_i8(void* p, I a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(a.v));
}

LB_INLINE F operator+(F a, F b) { return {_mm512_add_ps(a.v, b.v)}; }
LB_INLINE F operator-(F a, F b) { return {_mm512_sub_ps(a.v, b.v)}; }
LB_INLINE F operator*(F a, F b) { return {_mm512_mul_ps(a.v, b.v)}; }
LB_INLINE F operator/(F a, F b) { return {_mm512_div_ps(a.v, b.v)}; }
LB_INLINE F fma(F a, F b, F c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
LB_INLINE F min(F a, F b) { return {_mm512_min_ps(a.v, b.v)}; }
LB_INLINE F max(F a, F b) { return {_mm512_max_ps(a.v, b.v)}; }
LB_INLINE F sqrt(F a) { return {_mm512_sqrt_ps(a.v)}; }
LB_INLINE F round(F a) { return {_mm512_roundscale_ps(a.v, _MM_FROUND_TO_NEAREST_INT)}; }
LB_INLINE F if_less(F a, F b, F yes, F no) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), no.v, yes.v)};
}
LB_INLINE I truncate(F a) { return {_mm512_cvttps_epi32(a.v)}; }
LB_INLINE F to_float(I a) { return {_mm512_cvtepi32_ps(a.v)}; }
LB_INLINE I bits(F a) { return {_mm512_castps_si512(a.v)}; }
LB_INLINE F from_bits(I a) { return {_mm512_castsi512_ps(a.v)}; }

LB_INLINE F evens(F a, F b) {
  const __m512i lanes = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  return {_mm512_permutex2var_ps(a.v, lanes, b.v)};
}
LB_INLINE F odds(F a, F b) {
  const __m512i lanes = _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
  return {_mm512_permutex2var_ps(a.v, lanes, b.v)};
}
template <int kDistance>
LB_INLINE F swap_lanes(F a) {
  constexpr int kPattern = kDistance == 1 || kDistance == 4 ? 0xb1 : 0x4e;
  if constexpr (kDistance < 4) return {_mm512_shuffle_ps(a.v, a.v, kPattern)};
  return {_mm512_shuffle_f32x4(a.v, a.v, kPattern)};
}
template <int kDistance>
LB_INLINE F blend(F a, F b) {
  constexpr int kMask = kDistance == 1 ? 0xaaaa : kDistance == 2 ? 0xcccc : kDistance == 4 ? 0xf0f0 : 0xff00;
  return {_mm512_mask_blend_ps(kMask, a.v, b.v)};
}
template <class Op>
LB_INLINE float reduce(F a, Op op) {
  a = op(a, F{_mm512_shuffle_f32x4(a.v, a.v, 0x4e)});
  a = op(a, F{_mm512_shuffle_f32x4(a.v, a.v, 0xb1)});
  a = op(a, F{_mm512_shuffle_ps(a.v, a.v, 0x4e)});
  a = op(a, F{_mm512_shuffle_ps(a.v, a.v, 0xb1)});
  return _mm_cvtss_f32(_mm512_castps512_ps128(a.v));
}

LB_INLINE I operator+(I a, I b) { return {_mm512_add_epi32(a.v, b.v)}; }
LB_INLINE I operator-(I a, I b) { return {_mm512_sub_epi32(a.v, b.v)}; }
LB_INLINE I operator&(I a, I b) { return {_mm512_and_si512(a.v, b.v)}; }
LB_INLINE I operator|(I a, I b) { return {_mm512_or_si512(a.v, b.v)}; }
LB_INLINE I shift_left(I a, int n) { return {_mm512_slli_epi32(a.v, n)}; }
LB_INLINE I shift_left(I a, I n) { return {_mm512_sllv_epi32(a.v, n.v)}; }
LB_INLINE I shift_right(I a, int n) { return {_mm512_srai_epi32(a.v, n)}; }
LB_INLINE I bytes_lookup(const u8* table, I index) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load128(table)), index.v)};
}

constexpr bool kBytesSaturate = false;
constexpr int kDotTokens = 8;
constexpr int dot_class(int) { return 255; }

template <int kMaxCode>
struct Dot {
  __m512i sum;
  LB_INLINE void start(int offset) { sum = _mm512_set1_epi32(offset); }
  template <int kGroup>
  LB_INLINE void add(I codes, I x) {
    __m512i next = _mm512_dpbusd_epi32(sum, codes.v, x.v);
    LB_PIN(next);
    sum = next;
  }
  LB_INLINE I total() const { return {sum}; }
};

using NarrowDot = Dot<64>;

}  // namespace
}  // namespace lb
