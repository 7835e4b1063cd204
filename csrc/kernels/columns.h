// A block of weights on its way into a panel: sixteen rows side by side, one in each lane.
#pragma once

#include "codecs.h"
#include "rows.h"

namespace lb {
namespace {

struct Columns {
  F at[kBlockCols];

  Columns(const Linear& shape, Array source, i64 panel, i64 first_col) {
    for (int half = 0; half < kBlockCols; half += kLanes) {
      auto row = [&](int lane) LB_LAMBDA {
        const i64 index = panel * kLanes + lane;
        return index < shape.rows ? load(advance(source, index * shape.cols), first_col + half, shape.cols)
                                  : zeros();
      };
      transpose(row, [&](int k, F column) LB_LAMBDA { at[half + k] = column; });
    }
  }

  template <class Op>
  F fold(F start, Op op) const {
    for (const F& column : at) start = op(start, column);
    return start;
  }
  F lowest() const {
    return fold(at[0], [](F a, F b) LB_LAMBDA { return min(a, b); });
  }
  F highest() const {
    return fold(at[0], [](F a, F b) LB_LAMBDA { return max(a, b); });
  }
  F largest() const { return max(abs(lowest()), abs(highest())); }
  bool finite() const {
    return sum_of(fold(zeros(), [](F a, F b) LB_LAMBDA { return fma(b, zeros(), a); })) == 0;
  }
};

// Stores the code of each column, code(k), where Codec::stored finds it.
template <class Codec, class Code>
void write_codes(u8* block, Code code) {
  constexpr int kBits = Codec::kBits, kLow = Codec::kLowBits, kExtra = kBits - kLow;
  I planes[kBits];
  for (I& plane : planes) plane = splat_int(0);
  for (int k = 0; k < kBlockCols; ++k) {
    const int group = k / 4;
    auto place = [&](int plane, I value, int bit) {
      planes[plane] = planes[plane] | shift_left(value, 8 * (k % 4) + bit);
    };
    const I value = code(k);
    if constexpr (kBits == 8) {
      place(group, value, 0);
    } else {
      place(group * kLow / 8, value & ((1 << kLow) - 1), group * kLow % 8);
      if constexpr (kExtra > 0)
        place(kLow + group * kExtra / 8, shift_right(value, kLow), group * kExtra % 8);
    }
  }
  for (int plane = 0; plane < kBits; ++plane) store_int(block + Codec::kHeader + 64 * plane, planes[plane]);
}

inline bool fits_f16(F a) { return max_of(abs(a)) <= kMaxF16; }

}  // namespace
}  // namespace lb
