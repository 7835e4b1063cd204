// A codec reads one weight format. The matmul, the gather and the quantizer are written once over the codecs.
//
// A matrix is a run of panels of 16 rows, and a panel a run of blocks of 32 columns, with one row per lane.
// An integer codec yields a block in eight groups: each lane holds four neighbouring columns of its row as
// unsigned bytes, and weight = scale * (byte - kZero) + minimum. A float codec yields one column at a time,
// before its scale.
#pragma once

#include "../simd/simd.h"
#include "../team.h"

namespace lb {
namespace {

constexpr int kBlockCols = 32, kGroups = 8;

LB_INLINE I each_byte_is(int byte) { return splat_int(int(0x01010101u * unsigned(byte))); }

// Uniform reads evenly spaced codes. A block is [16 scales][16 minimums, if any][low nibbles][high bits, if
// any]; 8-bit codes are whole bytes.
template <int kCodeBits, bool kMinimum>
struct Uniform {
  static constexpr bool kInteger = true, kHasMinimum = kMinimum, kRowScale = false;
  static constexpr int kBits = kCodeBits, kMaxCode = (1 << kBits) - 1,
                       kZero = kMinimum ? 0 : 1 << (kBits - 1);
  static constexpr int kPanelHeader = 0, kHeader = kMinimum ? 64 : 32, kBytes = kHeader + 64 * kBits;

  static LB_INLINE F scale(const u8* block) { return load_f16(block); }
  static LB_INLINE F minimum(const u8* block) { return load_f16(block + 32); }

  template <int kGroup>
  static LB_INLINE I stored(const u8* block) {
    const u8* codes = block + kHeader;
    if constexpr (kBits == 8) {
      return load_int(codes + 64 * kGroup);
    } else {
      I low = load_int(codes + 64 * (kGroup / 2));
      if constexpr (kGroup % 2) low = shift_right(low, 4);
      low = low & each_byte_is(15);
      if constexpr (kBits == 4) return low;
      constexpr int kExtra = kBits - 4, kAt = kGroup * kExtra % 8;
      const I high = load_int(codes + 256 + 64 * (kGroup * kExtra / 8));
      const I moved = kAt < 4 ? shift_left(high, 4 - kAt) : shift_right(high, kAt - 4);
      return low | (moved & each_byte_is(kMaxCode - 15));
    }
  }
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    return stored<kGroup>(block);
  }
};

// Nf4 reads the NF4 code book as whole numbers. Of all multipliers that fit a byte, 112.048 leaves the least
// error on normal weights, and no bias: each value is within 0.4% of its block's largest weight.
struct Nf4 : Uniform<4, false> {
  static constexpr int kMaxCode = 255, kZero = 128;
  static LB_INLINE F scale(const u8* block) { return load_f16(block) * (1 / 112.048f); }
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    static constexpr u8 kTable[] = {16,  50,  69,  84,  96,  107, 118, 128,
                                    137, 146, 156, 166, 177, 191, 209, 240};
    return bytes_lookup(kTable, stored<kGroup>(block));
  }
};

// Every E2M1 value is a multiple of 1/2, so Fp4 reads twice the value and halves the scale.
struct Fp4 : Uniform<4, false> {
  static constexpr int kMaxCode = 24, kZero = 12;
  static LB_INLINE F scale(const u8* block) { return load_f16(block) * 0.5f; }
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    static constexpr u8 kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return bytes_lookup(kTable, stored<kGroup>(block));
  }
};

// Every E2M3 value is a multiple of 1/8. A code is 32 plus or minus the value's five magnitude bits, and the
// step between values doubles 16 codes from the middle, and again at 24.
struct Fp6 : Uniform<6, false> {
  static constexpr int kMaxCode = 124, kZero = 64;
  static LB_INLINE F scale(const u8* block) { return load_f16(block) * 0.125f; }
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    const I code = stored<kGroup>(block);
    // The tables hold what the wider steps subtract from codes 0 to 15, and add to codes 63 down to 48. All
    // other codes look up zero.
    static constexpr u8 kBelow[] = {32, 29, 26, 23, 20, 17, 14, 11, 8, 7, 6, 5, 4, 3, 2, 1};
    static constexpr u8 kAbove[] = {29, 26, 23, 20, 17, 14, 11, 8, 7, 6, 5, 4, 3, 2, 1, 0};
    return code + each_byte_is(32) + bytes_lookup(kAbove, each_byte_is(0xaf) - code) -
           bytes_lookup(kBelow, code + each_byte_is(0x70));
  }
};

// A W8A8 panel starts with one float32 scale per row, and its blocks hold only code bytes.
struct W8A8 : Uniform<8, false> {
  static constexpr bool kRowScale = true;
  static constexpr int kPanelHeader = 64, kHeader = 0, kBytes = 512;
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    return load_int(block + 64 * kGroup);
  }
};

// Expanded holds a block of any integer codec, decoded once for a matmul over many tokens.
template <int kMost, bool kMinimum>
struct Expanded {
  static constexpr bool kInteger = true, kHasMinimum = kMinimum, kRowScale = false;
  static constexpr int kMaxCode = kMost, kPanelHeader = 0, kHeader = kMinimum ? 128 : 64,
                       kBytes = kHeader + 512;

  static LB_INLINE F scale(const u8* block) { return load(reinterpret_cast<const float*>(block)); }
  static LB_INLINE F minimum(const u8* block) { return scale(block + 64); }
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    return load_int(block + kHeader + 64 * kGroup);
  }

  template <class Codec>
  static LB_INLINE void fill(u8* block, const u8* from) {
    store(reinterpret_cast<float*>(block), Codec::scale(from));
    if constexpr (kMinimum) store(reinterpret_cast<float*>(block + 64), Codec::minimum(from));
    unroll<kGroups>([&](auto g) LB_LAMBDA {
      store_int(block + kHeader + 64 * g, Codec::template group<decltype(g)::value>(from));
    });
  }
};

// E5M2 is the upper byte of an fp16. E4M3 shifted down one bit is an fp16 of 1/256 its value, and is read as
// that fp16.
template <int kExponentBits>
LB_INLINE F load_fp8(const void* p) {
  return kExponentBits == 4 ? load_i8_as_f16<7, 0xbfff>(p) : load_i8_as_f16<8, 0xffff>(p);
}

template <int kExponent>
struct Fp8 {
  static constexpr bool kInteger = false;
  static constexpr int kExponentBits = kExponent, kPanelHeader = 0, kHeader = 32, kBytes = kHeader + 512;
  static LB_INLINE F scale(const u8* block) { return load_f16(block); }
  static LB_INLINE F column(const u8* block, int k) {
    return load_fp8<kExponent>(block + kHeader + kLanes * k);
  }
};

template <DType kType>
struct Half {
  static constexpr bool kInteger = false;
  static constexpr DType kDType = kType;
  static constexpr int kPanelHeader = 0, kHeader = 0, kBytes = 1024;
  static LB_INLINE F scale(const u8*) { return splat(1); }
  static LB_INLINE F column(const u8* block, int k) {
    return kType == kF16 ? load_f16(block + 2 * kLanes * k) : load_bf16(block + 2 * kLanes * k);
  }
};

// Calls body(codec) with the format's codec. It does nothing for kDense.
template <class Body>
LB_INLINE void with_codec(Format format, Body body) {
  switch (format) {
    case kSymInt4:
      return body(Uniform<4, false>());
    case kAsymInt4:
      return body(Uniform<4, true>());
    case kSymInt5:
      return body(Uniform<5, false>());
    case kAsymInt5:
      return body(Uniform<5, true>());
    case kSymInt8:
      return body(Uniform<8, false>());
    case kNf4:
      return body(Nf4());
    case kFp4:
      return body(Fp4());
    case kFp6:
      return body(Fp6());
    case kFp8E4M3:
      return body(Fp8<4>());
    case kFp8E5M2:
      return body(Fp8<5>());
    case kFp16:
      return body(Half<kF16>());
    case kBf16:
      return body(Half<kBF16>());
    case kW8A8:
      return body(W8A8());
    case kDense:
      return;
  }
}

constexpr i64 blocks_in(i64 cols) { return ceil_div(cols, kBlockCols); }

template <class Codec>
constexpr i64 panel_bytes(i64 cols) {
  return Codec::kPanelHeader + blocks_in(cols) * Codec::kBytes;
}

template <class Codec>
LB_INLINE u8* panel_of(const Linear& linear, i64 panel) {
  return static_cast<u8*>(linear.weight.data) + panel * panel_bytes<Codec>(linear.cols);
}

}  // namespace
}  // namespace lb
