// The rows of the KV cache: one head of one token each. ipex_lowbit/state/codecs.py has the same layouts.
//
// A head is padded with zeros to whole vectors. The quantized formats hold it after a Hadamard rotation,
// which spreads large channels over the others; queries are rotated to match, and attention's output back.
#pragma once

#include "grids.h"
#include "rotation.h"
#include "rows.h"

namespace lb {
namespace {

LB_INLINE F splat_bf16(const u8* p) {
  std::uint16_t half;
  std::memcpy(&half, p, sizeof half);
  return from_bits(splat_int(int(std::uint32_t(half) << 16)));
}

// Stores a scale as bf16, rounded away from zero so that nothing is clipped, and returns its inverse.
LB_INLINE float write_scale(u8* p, float scale) {
  std::uint32_t word;
  std::memcpy(&word, &scale, sizeof word);
  word = scale == scale ? (word + 0xffff) & 0xffff0000 : 0x7fc00000;
  const std::uint16_t half = std::uint16_t(word >> 16);
  std::memcpy(p, &half, sizeof half);
  std::memcpy(&scale, &word, sizeof word);
  return inverse(scale);
}

template <DType kType>
struct FloatRows {
  static constexpr i64 bytes(i64 dim) { return dim * size_of(kType); }
  static LB_INLINE F read(const u8* row, i64 d, i64) {
    return load(advance({const_cast<u8*>(row), kType}, d));
  }
  static constexpr bool kRowScale = false;
  static void write(u8* row, const float* head, i64 dim) {
    for (i64 d = 0; d < dim; d += kLanes)
      store(advance({row, kType}, d),
            kType == kF16 ? clamp(load(head + d), -kMaxF16, kMaxF16) : load(head + d));
  }
};

// [one int8 or E4M3 byte per channel][scale]. `read` leaves the scale to its caller.
template <bool kFloat>
struct ByteRows {
  static constexpr i64 bytes(i64 dim) { return dim + 2; }
  static LB_INLINE F read(const u8* row, i64 d, i64) {
    return kFloat ? load_fp8<4>(row + d) : to_float(load_i8(row + d));
  }
  static constexpr bool kRowScale = true;
  static void write(u8* row, const float* head, i64 dim) {
    using E4M3 = Grid<Fp8<4>>;
    F largest = zeros();
    for (i64 d = 0; d < dim; d += kLanes) largest = max(largest, abs(load(head + d)));
    const float gain = write_scale(row + dim, max_of(largest) / (kFloat ? E4M3::kPeak : 127));
    for (i64 d = 0; d < dim; d += kLanes) {
      const F x = load(head + d) * gain;
      store_i8(row + d, kFloat ? E4M3::code(E4M3::nearest(x)) : truncate(round(x)));
    }
  }
};

// [8 bytes per 16 channels: channel j in the low nibble of byte j, channel j + 8 in the high][their scales].
struct NibbleRows {
  static constexpr i64 bytes(i64 dim) { return dim / 2 + dim / 8; }
  static LB_INLINE F read(const u8* row, i64 d, i64 dim) {
    static constexpr std::int32_t kShifts[kLanes] = {28, 28, 28, 28, 28, 28, 28, 28,
                                                     24, 24, 24, 24, 24, 24, 24, 24};
    const I codes = shift_right(shift_left(load_i8_twice(row + (d >> 1)), load_int(kShifts)), 28);
    return to_float(codes) * splat_bf16(row + (dim >> 1) + (d >> 3));
  }
  static constexpr bool kRowScale = false;
  static void write(u8* row, const float* head, i64 dim) {
    for (i64 d = 0; d < dim; d += kLanes) {
      const F x = load(head + d);
      const float high = max_of(x), low = -max_of(zeros() - x);
      const float gain = write_scale(row + dim / 2 + d / 8, (high < -low ? low : high) / -8);
      u8 codes[kLanes];
      store_i8(codes, truncate(round(clamp(x * gain, -8, 7))));
      for (int j = 0; j < 8; ++j) row[d / 2 + j] = u8((codes[j] & 15) | codes[j + 8] << 4);
    }
  }
};

template <class Body>
LB_INLINE void with_rows(CacheFormat format, Body body) {
  switch (format) {
    case kCacheF32:
      return body(FloatRows<kF32>());
    case kCacheF16:
      return body(FloatRows<kF16>());
    case kCacheBF16:
      return body(FloatRows<kBF16>());
    case kCacheInt8:
      return body(ByteRows<false>());
    case kCacheFp8:
      return body(ByteRows<true>());
    case kCacheInt4:
      return body(NibbleRows());
  }
}

// Rotates runs of the largest power of two that divides `dim`. The rotation is its own inverse.
inline void hadamard(float* head, i64 dim) {
  const i64 run = dim & -dim;
  const float gain = 1 / std::sqrt(float(run));
  for (i64 d = 0; d < dim; d += kLanes) store(head + d, rotate_lanes(load(head + d)) * gain);
  for (i64 step = kLanes; step < run; step *= 2) {
    for (i64 d = 0; d < dim; d += kLanes) {
      if (d & step) continue;
      const F a = load(head + d), b = load(head + d + step);
      store(head + d, a + b);
      store(head + d + step, a - b);
    }
  }
}

// The rows of one head from some key on. From key `wrap` on, they go on at the start of the ring.
struct RowRing {
  u8* first;
  i64 stride, wrap, capacity;

  LB_INLINE u8* at(i64 key) const { return first + (key < wrap ? key : key - capacity) * stride; }
  // Sixteen rows, of which those from `count` on repeat the last.
  LB_INLINE void list(i64 count, const u8** rows) const {
    if (count == kLanes && wrap >= kLanes)
      return unroll<kLanes>([&](auto i) LB_LAMBDA { rows[i] = first + i * stride; });
    for (i64 i = 0; i < kLanes; ++i) rows[i] = at(lesser(i, count - 1));
  }
  LB_INLINE RowRing from(i64 key) const {
    return {at(key), stride, key < wrap ? wrap - key : capacity, capacity};
  }
};

// A state with its sizes worked out, and its keys counted from the token `first_token`. A key row ends with
// its outlier channels, and so does a prepared query.
struct CacheView : KVState {
  i64 dim, query_dim, first_row, key_bytes, value_bytes = 0;

  CacheView(const KVState& state, i64 first_token)
      : KVState(state),
        dim(round_up(head_dim, kLanes)),
        query_dim(dim + round_up(outlier_count, kLanes)),
        first_row(first_token - origin < capacity ? first_token - origin
                                                  : (first_token - origin) % capacity) {
    with_rows(format, [&](auto rows) { value_bytes = decltype(rows)::bytes(dim); });
    key_bytes = value_bytes + 2 * outlier_count;
  }

  bool rotated() const { return format >= kCacheInt8; }
  RowRing key_rows(i64 head) const { return ring(keys, head, key_bytes); }
  RowRing value_rows(i64 head) const { return ring(values, head, value_bytes); }

  // The sixteen outlier channels of a key row that meet channel `d` and on of a prepared query.
  LB_INLINE F read_outliers(const u8* row, i64 d) const {
    return load_f16_pairs(row + value_bytes + 2 * (d - dim), int(outlier_count - (d - dim)) / 2);
  }

  // Brings a query or a key, in a scratch row, into the basis of the stored keys: `query_dim` numbers.
  void prepare(float* out, i64 kv_head) const {
    for (i64 d = dim; d < query_dim; d += kLanes) store(out + d, zeros());
    for (i64 i = 0; i < outlier_count; ++i)
      std::swap(out[dim + i], out[outliers[kv_head * outlier_count + i]]);
    if (rotated()) hadamard(out, dim);
  }

  // Fetches the rows that `write` will fill.
  LB_INLINE void fetch(i64 head, i64 key) const {
    const u8 *key_row = key_rows(head).at(key), *value_row = value_rows(head).at(key);
    for (i64 at = 0; at < key_bytes; at += 64)
      prefetch_to_write(key_row, at), prefetch_to_write(value_row, at);
  }

  void write(i64 head, i64 key, const float* new_key, const float* new_value) const {
    float row[kMaxHeadDim + kMaxOutliers];
    u8* key_row = key_rows(head).at(key);
    with_rows(format, [&](auto rows) {
      read_row(row, floats(new_key), head_dim);
      prepare(row, head);
      rows.write(key_row, row, dim);
      for (i64 i = 0; i < outlier_count; i += kLanes)
        store({key_row + value_bytes, kF16}, i, outlier_count, clamp(load(row + dim + i), -kMaxF16, kMaxF16));
      read_row(row, floats(new_value), head_dim);
      if (rotated()) hadamard(row, dim);
      rows.write(value_rows(head).at(key), row, dim);
    });
  }

 private:
  RowRing ring(u8* rows, i64 head, i64 stride) const {
    return {rows + (head * head_rows + first_row) * stride, stride, capacity - first_row, capacity};
  }
};

}  // namespace
}  // namespace lb
