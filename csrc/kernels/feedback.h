// Packs the rotated formats. Each weight is rounded after it has taken over a share of the errors before it.
#pragma once

#include "columns.h"
#include "grids.h"
#include "rotation.h"

namespace lb {
namespace {

// How one block of a rotated matrix passes its rounding errors on. formats/rotated.py derives the numbers.
struct Feedback {
  float cost[32];                  // How much the square of each column's error counts.
  float passed_on[32][32];         // [k][j]: the share of column j's error that column k gives up, for j < k.
  float shift[kFeedbackRank][32];  // What each of the row's sums adds to the weights before they are rounded.
  float directions[kFeedbackRank][32];  // What each column's error then adds to those sums.
};

// Rounds a block at several scales side by side, because each column must wait for the one before it. The
// codes go to keep(column, code).
template <class Values, int kScales, class Keep>
LB_INLINE void round_in_turn(const Columns& block, const Feedback& feedback, const F* scales, F* losses,
                             Keep keep) {
  F errors[kBlockCols][kScales], gains[kScales];
  for (int s = 0; s < kScales; ++s) gains[s] = inverse(scales[s]), losses[s] = zeros();
  for (int k = 0; k < kBlockCols; ++k) {
    F owed[kScales];
    unroll<kScales>([&](auto s) LB_LAMBDA { owed[s] = zeros(); });
    for (int j = 0; j < k; ++j) {
      const F share = splat(feedback.passed_on[k][j]);
      unroll<kScales>([&](auto s) LB_LAMBDA { owed[s] = fma(share, errors[j][s], owed[s]); });
    }
    unroll<kScales>([&](auto s) LB_LAMBDA {
      const F wanted = block.at[k] - owed[s];
      const I code = Values::code(wanted * gains[s]);
      errors[k][s] = wanted - Values::value(code) * scales[s];
      losses[s] = fma(errors[k][s] * feedback.cost[k], errors[k][s], losses[s]);
      keep(k, code);
    });
  }
}

using ScaleByte = SmallFloat<4, -14>;
constexpr float kLargestScaleByte = 0x1.fp-8f;

// Stores bytes, given as signed floats, in the header of `block`, and returns the scales that they stand for.
template <class Codec>
LB_INLINE F put_scales(const u8* factors, u8* block, F bytes) {
  store_i8(block, truncate(bytes));
  return Codec::scale(factors, block, 0);
}

template <class Codec>
F best_scale_bytes(const Columns& block, const Feedback& feedback, const u8* factors) {
  using Values = Grid<Codec>;
  const F low = block.lowest(), high = block.highest();
  const F peak = if_less(high, abs(low), low, high) / from_bits(load_int(factors));
  F best = zeros(), least = splat(kInfinity);
  for (int candidate = 0; candidate < Values::kCandidates; candidate += 2) {
    F bytes[4], scales[4], losses[4];
    for (int s = 0; s < 4; ++s) {
      const F ideal = peak / splat(s % 2 ? Values::kHigh : Values::kLow);
      const F nearest = ScaleByte::magnitude_code(ScaleByte::nearest_within(ideal, kLargestScaleByte));
      bytes[s] = clamp(nearest + float(Values::kFirst + candidate + s / 2), 0, 127) +
                 if_less(ideal, zeros(), splat(-128), zeros());
      u8 header[kLanes];
      scales[s] = put_scales<Codec>(factors, header, bytes[s]);
    }
    round_in_turn<Values, 4>(block, feedback, scales, losses, [](int, I) {});
    for (int s = 0; s < 4; ++s) {
      best = if_less(losses[s], least, bytes[s], best);
      least = if_less(losses[s], least, losses[s], least);
    }
  }
  return best;
}

inline Columns rotated_block(const Linear& target, Array source, i64 panel, i64 col) {
  Columns block(target, source, panel, col);
  for (F& column : block.at) column = column * kRotationGain;
  rotate_columns(block.at);
  return block;
}

template <class Codec>
Status pack_rotated_panel(const Linear& target, Array source, const float* table, i64 panel) {
  using Values = Grid<Codec>;
  u8* out = panel_of<Codec>(target, panel);
  const Feedback* feedback = reinterpret_cast<const Feedback*>(table);
  F largest = splat(0x1p-60f);
  for (i64 col = 0; col < target.cols; col += kBlockCols) {
    const Columns block = rotated_block(target, source, panel, col);
    if (!block.finite()) return Columns(target, source, panel, col).finite() ? kTooLarge : kNotFinite;
    largest = max(largest, block.largest());
  }
  if (!fits_f16(largest)) return kTooLarge;
  // A row's factor is a power of two, under which the largest byte's scale is about 1/16 to 1/8 of `largest`.
  const u8* const factors = out;
  store_int(out, bits(from_bits(bits(largest) & 0x7f800000) * 16.f));
  out += Codec::kPanelHeader;
  F sums[kFeedbackRank];
  for (F& sum : sums) sum = zeros();
  for (i64 col = 0; col < target.cols; col += kBlockCols, out += Codec::kBytes, ++feedback) {
    const Columns exact = rotated_block(target, source, panel, col);
    Columns block = exact;
    for (int r = 0; r < kFeedbackRank; ++r)
      for (int k = 0; k < kBlockCols; ++k)
        block.at[k] = fma(sums[r], splat(feedback->shift[r][k]), block.at[k]);
    if (!block.finite()) return kTooLarge;
    const F scale = put_scales<Codec>(factors, out, best_scale_bytes<Codec>(block, *feedback, factors));
    I codes[kBlockCols];
    F loss;
    round_in_turn<Values, 1>(block, *feedback, &scale, &loss, [&](int k, I code) { codes[k] = code; });
    write_codes<Codec>(out, [&](int k) { return codes[k]; });
    for (int k = 0; k < kBlockCols; ++k) {
      const F error = exact.at[k] - Values::value(codes[k]) * scale;
      for (int r = 0; r < kFeedbackRank; ++r)
        sums[r] = fma(error, splat(feedback->directions[r][k]), sums[r]);
    }
  }
  return kDone;
}

}  // namespace
}  // namespace lb
