// Work on one row of numbers: dtype conversion, norms, RoPE and activation functions.
//
// A scratch row is float32 with room for whole vectors. Callers' arrays are never touched past their end.
#pragma once

#include "../simd/simd.h"
#include "../team.h"

namespace lb {
namespace {

constexpr i64 size_of(DType dtype) { return dtype == kF32 ? 4 : dtype == kBool ? 1 : 2; }

LB_INLINE Array advance(Array array, i64 count) {
  return {static_cast<u8*>(array.data) + count * size_of(array.dtype), array.dtype};
}

// A bool reads as an additive mask: 0 for true and minus infinity for false.
LB_INLINE F load(Array array) {
  if (array.dtype == kF32) return load(static_cast<const float*>(array.data));
  if (array.dtype == kF16) return load_f16(array.data);
  if (array.dtype == kBF16) return load_bf16(array.data);
  return if_less(abs(to_float(load_i8(array.data))), splat(0.5f), splat(-kInfinity), zeros());
}

LB_INLINE void store(Array array, F value) {
  if (array.dtype == kF32) return store(static_cast<float*>(array.data), value);
  if (array.dtype == kF16) return store_f16(array.data, value);
  store_bf16(array.data, value);
}

// The vector at `index` of an array that ends at `end`, padded with zero bytes.
LB_INLINE F load(Array array, i64 index, i64 end) {
  if (index + kLanes <= end) return load(advance(array, index));
  float padded[kLanes] = {};
  if (index < end) std::memcpy(padded, advance(array, index).data, (end - index) * size_of(array.dtype));
  return load(Array{padded, array.dtype});
}

LB_INLINE void store(Array array, i64 index, i64 end, F value) {
  if (index + kLanes <= end) return store(advance(array, index), value);
  float padded[kLanes];
  store(Array{padded, array.dtype}, value);
  if (index < end) std::memcpy(advance(array, index).data, padded, (end - index) * size_of(array.dtype));
}

LB_INLINE Array floats(const float* data) { return {const_cast<float*>(data), kF32}; }

// Fills whole vectors of `row`, with zeros past `count`.
inline void read_row(float* row, Array from, i64 count) {
  for (i64 i = 0; i < count; i += kLanes) store(row + i, load(from, i, count));
}

LB_INLINE void fetch_row(Array row, i64 count) {
  for (i64 at = 0; at < count * size_of(row.dtype); at += 64) prefetch(row.data, at);
}

inline void write_row(Array to, const float* row, i64 count, float gain = 1) {
  for (i64 i = 0; i < count; i += kLanes) store(to, i, count, load(row + i) * gain);
}

// The float32 numbers that are left of `values` once they are stored as `dtype`.
LB_INLINE F rounded_to(DType dtype, F values) {
  float stored[kLanes];
  store(Array{stored, dtype}, values);
  return load(Array{stored, dtype});
}

inline float scalar(Array array, i64 index) { return sum_of(load(array, index, index + 1)); }

LB_INLINE float sum_of_squares(const float* row, i64 count, F mean) {
  const Array in = floats(row);
  F squares = zeros();
  for (i64 i = 0; i < count; i += kLanes) {
    F centred = load(in, i, count) - mean;
    if (i + kLanes > count) centred = first_lanes(centred, count - i, zeros());
    squares = fma(centred, centred, squares);
  }
  return sum_of(squares);
}

LB_INLINE void normalize_by(float* row, i64 count, const Norm& norm, F mean, float variance) {
  const Array in = floats(row);
  const float gain = 1 / std::sqrt(variance + float(norm.eps));
  const float offset = float(norm.offset);
  const Array weight = norm.weight, bias = norm.bias;
  for (i64 i = 0; i < count; i += kLanes) {
    F value = (load(in, i, count) - mean) * gain;
    if (weight.data) value = value * (load(weight, i, count) + offset);
    if (bias.data) value = value + load(bias, i, count);
    store(in, i, count, value);
  }
}

// Normalizes exactly `count` numbers in place, unless the norm is absent.
inline void normalize(float* row, i64 count, const Norm& norm) {
  if (norm.kind == kNoNorm) return;
  F mean = zeros();
  if (norm.kind == kLayerNorm) {
    for (i64 i = 0; i < count; i += kLanes) mean = mean + load(floats(row), i, count);
    mean = splat(sum_of(mean) / float(count));
  }
  normalize_by(row, count, norm, mean, sum_of_squares(row, count, mean) / float(count));
}

// RoPE at one position, with its angles laid out one for each channel. Without angles it turns nothing.
class Rotation {
 public:
  Rotation(const Attention& op, const Rotary* rotary, i64 row)
      : neighbours_(op.rope == kRopeNeighbours),
        dim_(rotary ? rotary->dim * (op.angles == kPerPair ? 2 : 1) : 0) {
    if (!rotary) return;
    lay_out(cos_, advance(rotary->cos, row * rotary->dim), rotary->dim, op.angles);
    lay_out(sin_, advance(rotary->sin, row * rotary->dim), rotary->dim, op.angles);
  }

  void turn(float* head) const {
    if (neighbours_) {
      for (i64 i = 0; i < dim_; i += 2) {
        const float a = head[i], b = head[i + 1];
        head[i] = a * cos_[i] - b * sin_[i];
        head[i + 1] = b * cos_[i + 1] + a * sin_[i + 1];
      }
      return;
    }
    const i64 half = dim_ / 2;
    const Array first = floats(head), second = floats(head + half);
    for (i64 i = 0; i < half; i += kLanes) {
      const F a = load(first, i, half), b = load(second, i, half);
      store(first, i, half, a * load(cos_ + i) - b * load(sin_ + i));
      store(second, i, half, fma(a, load(sin_ + half + i), b * load(cos_ + half + i)));
    }
  }

 private:
  void lay_out(float* table, Array given, i64 count, Angles angles) const {
    for (i64 d = 0; d < dim_ + kLanes; d += kLanes) store(table + d, load(given, d, count));
    if (angles == kPerChannel) return;
    for (i64 i = dim_ - 1; neighbours_ && i > 0; --i) table[i] = table[i / 2];
    for (i64 d = 0; !neighbours_ && d < dim_ / 2; d += kLanes)
      store(table + dim_ / 2 + d, load(given, d, count));
  }

  bool neighbours_;
  i64 dim_;
  float cos_[kMaxHeadDim + kLanes], sin_[kMaxHeadDim + kLanes];
};

LB_INLINE F sigmoid(F x) { return splat(1) / (exp(zeros() - x) + 1.f); }

LB_INLINE F activate(Activation kind, F x) {
  if (kind == kGelu) {
    // erfc by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7.
    const F z = abs(x) * 0.70710678f, t = splat(1) / fma(z, splat(0.3275911f), splat(1));
    F p = fma(t, splat(1.061405429f), splat(-1.453152027f));
    p = fma(p, t, splat(1.421413741f));
    p = fma(p, t, splat(-0.284496736f));
    p = fma(p, t, splat(0.254829592f));
    const F tail = p * t * exp(zeros() - z * z) * 0.5f;
    return x * if_less(x, zeros(), tail, splat(1) - tail);
  }
  if (kind >= kRelu) {
    const F positive = max(zeros(), x);
    return kind == kRelu ? positive : positive * positive;
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u), so the remaining functions are all x times a sigmoid.
  const F u = kind == kSilu        ? x
              : kind == kQuickGelu ? x * 1.702f
                                   : x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f));
  return x / (exp(zeros() - u) + 1.f);
}

}  // namespace
}  // namespace lb
