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

constexpr int kBlockCols = 32, kGroups = 8, kSuperblock = 8;  // A superblock is this many blocks.

LB_INLINE I each_byte_is(int byte) { return splat_int(int(0x01010101u * unsigned(byte))); }

// What an integer codec is, unless it says otherwise.
struct IntegerCodec {
  static constexpr bool kInteger = true, kRowScale = false;
  static constexpr bool kRotated = false;  // It multiplies rotated activations, in a NarrowDot.
  static constexpr int kParts = 1;         // The number of equal parts of a block that have their own scales.
  static constexpr bool kHasFactors = false;  // Its scales need the panel's header.
  // A panel's header has kPanelHeader bytes, and kSuperBytes for each superblock.
  static constexpr int kPanelHeader = 0, kSuperBytes = 0;
};

// Uniform reads evenly spaced codes. A block is [16 scales][16 minimums, if any][low bits][high bits, if
// any]. The low bits are a nibble, or two bits of a shorter code; 8-bit codes are whole bytes.
template <int kCodeBits, bool kMinimum, int kHeaderBytes = kMinimum ? 64 : 32>
struct Uniform : IntegerCodec {
  static constexpr bool kHasMinimum = kMinimum;
  static constexpr int kBits = kCodeBits, kLowBits = kBits < 4 ? 2 : 4, kMaxCode = (1 << kBits) - 1,
                       kZero = kMinimum ? 0 : 1 << (kBits - 1);
  static constexpr int kHeader = kHeaderBytes, kBytes = kHeader + 64 * kBits;

  static LB_INLINE F scale(const u8* block) { return load_f16(block); }
  static LB_INLINE F minimum(const u8* block) { return load_f16(block + 32); }

  template <int kGroup>
  static LB_INLINE I stored(const u8* block) {
    const u8* codes = block + kHeader;
    if constexpr (kBits == 8) {
      return load_int(codes + 64 * kGroup);
    } else {
      constexpr int kLowMask = (1 << kLowBits) - 1, kExtra = kBits - kLowBits, kAt = kGroup * kExtra % 8;
      I low = load_int(codes + 64 * (kGroup * kLowBits / 8));
      if constexpr (kGroup * kLowBits % 8) low = shift_right(low, kGroup * kLowBits % 8);
      low = low & each_byte_is(kLowMask);
      if constexpr (!kExtra) return low;
      const I high = load_int(codes + 64 * (kLowBits + kGroup * kExtra / 8));
      const I moved = kAt < kLowBits ? shift_left(high, kLowBits - kAt) : shift_right(high, kAt - kLowBits);
      return low | (moved & each_byte_is(kMaxCode - kLowMask));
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

// Tabled reads codes that pick whole numbers from Values::kTable, which holds each plus Values::kZero.
template <class Values, int kCodeBits, int kHeaderBytes = 32>
struct Tabled : Uniform<kCodeBits, false, kHeaderBytes> {
  static constexpr int kMaxCode = Values::kMaxCode, kZero = Values::kZero;
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    return bytes_lookup(Values::kTable, Tabled::template stored<kGroup>(block));
  }
};

// Every E2M1 value is a multiple of 1/2, so its codecs read twice the value and halve the scale.
struct E2M1Values {
  static constexpr int kMaxCode = 24, kZero = 12;
  static constexpr u8 kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

struct Fp4 : Tabled<E2M1Values, 4> {
  static LB_INLINE F scale(const u8* block) { return load_f16(block) * 0.5f; }
};

// A scale is one byte: the exponent field of a float32.
struct Mxfp4 : Tabled<E2M1Values, 4, 16> {
  static LB_INLINE F power(const u8* block) { return from_bits(shift_left(load_i8(block) & 255, 23)); }
  static LB_INLINE F scale(const u8* block) { return power(block) * 0.5f; }
};

// The values are those of llama.cpp's IQ4_NL.
struct Iq4Values {
  static constexpr int kMaxCode = 241, kZero = 128;
  static constexpr u8 kTable[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
};
using Iq4Nl = Tabled<Iq4Values, 4>;

// ipex_lowbit/formats/rotated.py says how these values were chosen.
struct Rot4Values {
  static constexpr int kMaxCode = 64, kZero = 32;
  static constexpr u8 kTable[16] = {0, 9, 14, 18, 22, 25, 28, 31, 34, 37, 40, 43, 46, 50, 55, 61};
};
struct Rot3Values {
  static constexpr int kMaxCode = 64, kZero = 32;
  static constexpr u8 kTable[16] = {2, 14, 22, 28, 34, 40, 48, 58};
};

// A Rotated panel starts with one float32 factor per row. A block's scale is that times a byte, which is a
// float with a sign, three exponent bits and four mantissa bits, read as the fp16 that has those bits.
template <class Values, int kCodeBits>
struct Rotated : Tabled<Values, kCodeBits, 16> {
  static constexpr bool kRotated = true, kHasFactors = true;
  static constexpr int kPanelHeader = 64;
  static LB_INLINE F scale(const u8* factors, const u8* block, int) {
    return load_i8_as_f16<6, 0x9fff>(block) * from_bits(load_int(factors));
  }
};
using Rot4 = Rotated<Rot4Values, 4>;
using Rot3 = Rotated<Rot3Values, 3>;

// KQuant reads GGUF's K-quants that have a scale for each 16 weights. The panel's header has 16 fp16 factors
// for each superblock, and then 16 more for minimums. A block starts with a byte for each half of each row:
// a signed multiplier of the factor, or a nibble for the scale below a nibble for the negated minimum.
template <int kCodeBits, bool kMinimum>
struct KQuant : Uniform<kCodeBits, kMinimum, 32> {
  static constexpr bool kHasFactors = true;
  static constexpr int kParts = 2, kSuperBytes = kMinimum ? 64 : 32;

  static LB_INLINE F scale(const u8* factors, const u8* block, int half) {
    const I bytes = load_i8(block + kLanes * half);
    return load_f16(factors) * to_float(kMinimum ? bytes & 15 : bytes);
  }
  static LB_INLINE F minimum(const u8* factors, const u8* block, int half) {
    return load_f16(factors + 32) * (zeros() - to_float(shift_right(load_i8(block + kLanes * half), 4) & 15));
  }
};

// The scale and the minimum of one part of block number `index` of a panel.
template <class Codec>
LB_INLINE F scale_of(const u8* panel, i64 index, const u8* block, int part) {
  if constexpr (Codec::kHasFactors) {
    return Codec::scale(panel + std::uint64_t(index) / kSuperblock * Codec::kSuperBytes, block, part);
  } else {
    return Codec::scale(block + part * Codec::kHeader / Codec::kParts);
  }
}
template <class Codec>
LB_INLINE F minimum_of(const u8* panel, i64 index, const u8* block, int part) {
  if constexpr (Codec::kHasFactors) {
    return Codec::minimum(panel + std::uint64_t(index) / kSuperblock * Codec::kSuperBytes, block, part);
  } else {
    return Codec::minimum(block + part * Codec::kHeader / Codec::kParts);
  }
}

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
template <int kMost, bool kMinimum, int kPartCount, bool kNarrow>
struct Expanded : IntegerCodec {
  static constexpr bool kHasMinimum = kMinimum, kRotated = kNarrow;
  static constexpr int kMaxCode = kMost, kParts = kPartCount, kHeader = kParts * (kMinimum ? 128 : 64),
                       kBytes = kHeader + 512;

  static LB_INLINE F scale(const u8* block) { return load(reinterpret_cast<const float*>(block)); }
  static LB_INLINE F minimum(const u8* block) { return scale(block + 64); }
  template <int kGroup>
  static LB_INLINE I group(const u8* block) {
    return load_int(block + kHeader + 64 * kGroup);
  }

  template <class Codec>
  static LB_INLINE void fill(u8* block, const u8* panel, i64 index, const u8* from) {
    for (int part = 0; part < kParts; ++part) {
      float* header = reinterpret_cast<float*>(block + part * kHeader / kParts);
      store(header, scale_of<Codec>(panel, index, from, part));
      if constexpr (kMinimum) store(header + kLanes, minimum_of<Codec>(panel, index, from, part));
    }
    unroll<kGroups>([&](auto g) LB_LAMBDA {
      store_int(block + kHeader + 64 * g, Codec::template group<decltype(g)::value>(from));
    });
  }
};

// Whether a block is eight groups of plain bytes, with one scale for each row.
template <class Codec>
constexpr bool kHoldsBytes = std::is_same_v<Codec, W8A8>;
template <int kMost, bool kMinimum, bool kNarrow>
constexpr bool kHoldsBytes<Expanded<kMost, kMinimum, 1, kNarrow>> = true;

// E5M2 is the upper byte of an fp16. E4M3 shifted down one bit is an fp16 of 1/256 its value, and is read as
// that fp16.
template <int kExponentBits>
LB_INLINE F load_fp8(const void* p) {
  return kExponentBits == 4 ? load_i8_as_f16<7, 0xbfff>(p) : load_i8_as_f16<8, 0xffff>(p);
}

template <int kExponent>
struct Fp8 {
  static constexpr bool kInteger = false;
  static constexpr int kExponentBits = kExponent, kPanelHeader = 0, kSuperBytes = 0, kHeader = 32,
                       kBytes = kHeader + 512;
  static LB_INLINE F scale(const u8* block) { return load_f16(block); }
  static LB_INLINE F column(const u8* block, int k) {
    return load_fp8<kExponent>(block + kHeader + kLanes * k);
  }
};

template <DType kType>
struct Half {
  static constexpr bool kInteger = false;
  static constexpr DType kDType = kType;
  static constexpr int kPanelHeader = 0, kSuperBytes = 0, kHeader = 0, kBytes = 1024;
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
    case kRot4:
      return body(Rot4());
    case kRot3:
      return body(Rot3());
    case kIq4Nl:
      return body(Iq4Nl());
    case kMxfp4:
      return body(Mxfp4());
    case kQ6K:
      return body(KQuant<6, false>());
    case kQ3K:
      return body(KQuant<3, false>());
    case kQ2K:
      return body(KQuant<2, true>());
    case kDense:
      return;
  }
}

constexpr i64 blocks_in(i64 cols) { return ceil_div(cols, kBlockCols); }

template <class Codec>
constexpr i64 header_bytes(i64 blocks) {
  return Codec::kPanelHeader + ceil_div(blocks, kSuperblock) * Codec::kSuperBytes;
}

template <class Codec>
constexpr i64 panel_bytes(i64 cols) {
  return header_bytes<Codec>(blocks_in(cols)) + blocks_in(cols) * Codec::kBytes;
}

template <class Codec>
LB_INLINE u8* panel_of(const Linear& linear, i64 panel) {
  return static_cast<u8*>(linear.weight.data) + panel * panel_bytes<Codec>(linear.cols);
}

}  // namespace
}  // namespace lb
