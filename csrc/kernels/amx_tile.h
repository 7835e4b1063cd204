// Up to sixteen tokens times a strip, on AMX. The sums are those of `integer_tile`, bit for bit.
//
// A block of a panel is already an AMX operand: eight rows, each with four columns of sixteen outputs. Every
// block has scales of its own, so its sums leave the tile registers, and vector code scales them.
#pragma once

#include "../simd/amx.h"
#include "matmul.h"

namespace lb {
namespace {

#if defined(LB_AMX)

constexpr bool kBuiltWithAmx = true;
static_assert(!kBytesSaturate, "AMX multiplies activations that keep their signs.");

// Tiles 0 to 3 are two pairs of sums, 4 and 5 activations, and 6 and 7 the weights of the two panels.
constexpr AmxShapes kAmxShapes = {1, 0, {}, {64, 64, 64, 64, 32, 32, 64, 64}, {16, 16, 16, 16, 16, 16, 8, 8}};

// Holds the tile registers for a while. Other libraries configure them too, on the same threads.
class AmxInUse {
 public:
  explicit AmxInUse(bool is_needed) : is_needed_(is_needed) {
    if (is_needed) _tile_loadconfig(&kAmxShapes);
  }
  AmxInUse(const AmxInUse&) = delete;
  ~AmxInUse() {
    if (is_needed_) _tile_release();
  }

 private:
  bool is_needed_;
};

// The instructions take their tiles' numbers as literals.
#define LB_AMX_BLOCK(first_sums, second_sums, activations, x, codes, panel_stride) \
  _tile_loadd(activations, x, sizeof(RoundedBlock));                               \
  _tile_loadd(6, codes, 64);                                                       \
  _tile_dpbsud(first_sums, activations, 6);                                        \
  _tile_loadd(7, (codes) + (panel_stride), 64);                                    \
  _tile_dpbsud(second_sums, activations, 7)

using AmxSums = std::int32_t[2][kAmxTokens][kLanes];

// With one scale for each row, the sums stay in their tiles to the end.
template <class Codec>
LB_INLINE void amx_rows(const u8* weights, i64 panel_stride, i64 blocks, const RoundedBlock* x, i64 tokens,
                        float* out, Ahead ahead) {
  alignas(64) AmxSums sums;
  _tile_zero(0);
  _tile_zero(1);
  for (i64 b = 0; b < blocks; ++b) {
    ahead.at_block(b);
    LB_AMX_BLOCK(0, 1, 4, x + b * kAmxTokens, weights + header_bytes<Codec>(blocks) + b * Codec::kBytes,
                 panel_stride);
  }
  _tile_stored(0, sums[0], 64);
  _tile_stored(1, sums[1], 64);
  for (i64 t = 0; t < tokens; ++t)
    for (int p = 0; p < 2; ++p)
      store(out + t * kStrip + p * kLanes,
            to_float(load_int(sums[p][t]) + splat_int(x[t].offset)) *
                (from_bits(load_int(weights + p * panel_stride)) * x[t].scale));
}

// The tile unit works on a run of four blocks while the vector unit scales the run before it, a quarter of
// the tokens with each block. So neither waits for the other.
template <class Codec>
LB_INLINE void amx_blocks(const u8* weights, i64 panel_stride, i64 blocks, const RoundedBlock* x, i64 tokens,
                          float* out, Ahead ahead) {
  constexpr int kRun = 4, kQuarter = kAmxTokens / kRun;
  alignas(64) AmxSums sums[2 * kRun];
  auto multiply = [&](i64 b) LB_LAMBDA {
    const u8* codes = weights + b * Codec::kBytes + Codec::kHeader;
    AmxSums& to = sums[b % (2 * kRun)];
    ahead.at_block(b);
    if (b % 2) {
      _tile_zero(2);
      _tile_zero(3);
      LB_AMX_BLOCK(2, 3, 5, x + b * kAmxTokens, codes, panel_stride);
      _tile_stored(2, to[0], 64);
      _tile_stored(3, to[1], 64);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      LB_AMX_BLOCK(0, 1, 4, x + b * kAmxTokens, codes, panel_stride);
      _tile_stored(0, to[0], 64);
      _tile_stored(1, to[1], 64);
    }
  };
  auto scale = [&](i64 first_block, i64 token, auto count) LB_LAMBDA {
    constexpr int kSums = 2 * decltype(count)::value;
    F totals[kSums];
    float* const corner = out + token * kStrip;
    unroll<kSums>([&](auto i) LB_LAMBDA { totals[i] = first_block ? load(corner + i * kLanes) : zeros(); });
    for (i64 b = first_block; b < lesser(first_block + kRun, blocks); ++b) {
      unroll<kSums>([&](auto i) LB_LAMBDA {
        const u8* block = weights + i % 2 * panel_stride + b * Codec::kBytes;
        const RoundedBlock& input = x[b * kAmxTokens + token + i / 2];
        const I total =
            load_int(sums[b % (2 * kRun)][i % 2][token + i / 2]) + splat_int(first_sum<Codec>(input));
        totals[i] = fma(scaled_sums<Codec>(total, input), Codec::scale(block), totals[i]);
        if constexpr (Codec::kHasMinimum) totals[i] = fma(Codec::minimum(block), splat(input.sum), totals[i]);
      });
    }
    unroll<kSums>([&](auto i) LB_LAMBDA { store(corner + i * kLanes, totals[i]); });
  };
  for (i64 b = 0; b < round_up(blocks, kRun) + kRun; ++b) {
    if (b < blocks) multiply(b);
    const i64 token = b % kRun * kQuarter;
    if (b >= kRun && token < tokens)
      with_count<kQuarter>(tokens - token,
                           [&](auto count) LB_LAMBDA { scale(b - b % kRun - kRun, token, count); });
  }
}

#undef LB_AMX_BLOCK

// The codec is W8A8, or an Expanded one whose blocks have one part.
template <class Codec>
LB_NOINLINE void amx_tile(const u8* weights, i64 panel_stride, i64 blocks, const RoundedBlock* x, i64 tokens,
                          float* out, Ahead ahead) {
  if constexpr (Codec::kRowScale) {
    amx_rows<Codec>(weights, panel_stride, blocks, x, tokens, out, ahead);
  } else {
    amx_blocks<Codec>(weights, panel_stride, blocks, x, tokens, out, ahead);
  }
}

#else

constexpr bool kBuiltWithAmx = false;

struct AmxInUse {
  explicit AmxInUse(bool) {}
};

template <class Codec, class... Arguments>
void amx_tile(Arguments...) {}

#endif

}  // namespace
}  // namespace lb
