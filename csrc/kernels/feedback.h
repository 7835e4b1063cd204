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

template <class Values>
F best_scale(const Columns& block, const Feedback& feedback) {
  const F low = block.lowest(), high = block.highest(), peak = if_less(high, abs(low), low, high);
  F best = peak * (1 / Values::kLow), least = splat(kInfinity);
  for (int candidate = 0; candidate < Values::kCandidates; candidate += 2) {
    F scales[4], losses[4];
    for (int s = 0; s < 4; ++s) {
      const float factor = Values::kFirst + Values::kStep * float(candidate + s / 2);
      scales[s] = rounded_to_f16(peak / splat(factor * (s % 2 ? Values::kHigh : Values::kLow)));
    }
    round_in_turn<Values, 4>(block, feedback, scales, losses, [](int, I) {});
    for (int s = 0; s < 4; ++s) {
      best = if_less(losses[s], least, scales[s], best);
      least = if_less(losses[s], least, losses[s], least);
    }
  }
  return best;
}

template <class Codec>
Status pack_rotated_panel(const Linear& target, Array source, const float* table, i64 panel) {
  using Values = Grid<Codec>;
  u8* out = panel_of<Codec>(target, panel);
  const Feedback* feedback = reinterpret_cast<const Feedback*>(table);
  F sums[kFeedbackRank];
  for (F& sum : sums) sum = zeros();
  for (i64 col = 0; col < target.cols; col += kBlockCols, out += Codec::kBytes, ++feedback) {
    Columns exact(target, source, panel, col);
    if (!exact.finite()) return kNotFinite;
    for (F& column : exact.at) column = column * kRotationGain;
    rotate_columns(exact.at);
    Columns block = exact;
    for (int r = 0; r < kFeedbackRank; ++r)
      for (int k = 0; k < kBlockCols; ++k)
        block.at[k] = fma(sums[r], splat(feedback->shift[r][k]), block.at[k]);
    const F scale = best_scale<Values>(block, *feedback);
    if (!block.finite() || !fits_f16(scale)) return kTooLarge;
    I codes[kBlockCols];
    F loss;
    round_in_turn<Values, 1>(block, *feedback, &scale, &loss, [&](int k, I code) { codes[k] = code; });
    store_f16(out, scale);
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
