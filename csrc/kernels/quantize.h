// Quantizes float weights into packed panels. Sixteen rows are rounded side by side, one in each lane.
#pragma once

#include <type_traits>

#include "columns.h"
#include "feedback.h"
#include "grids.h"

namespace lb {
namespace {

struct Fit {
  F scale, minimum;
};

// Rounds the block at each candidate scale, refits the scale (and minimum) by least squares, and keeps the
// fit of least error. A weight's error counts by sqrt(w^2 + the block's mean w^2) times its column's
// importance.
template <class Values, bool kMinimum>
Fit search(const Columns& block, const float* importance) {
  const F low = block.lowest(), high = block.highest();
  const F origin = kMinimum ? low : zeros();
  const F peak = kMinimum ? high - low : if_less(high, abs(low), low, high);
  // Working on x = (w - origin) / peak keeps every sum near 1, however large or small the weights are.
  const F to_unit = inverse(peak), to_size = inverse(block.largest());
  const F mean_square = block.fold(zeros(), [&](F sum, F w) LB_LAMBDA {
    return fma(w * to_size, w * to_size, sum);
  }) * (1.f / kBlockCols);
  F x[kBlockCols], cost[kBlockCols], sum_c = zeros(), sum_x = zeros();
  for (int k = 0; k < kBlockCols; ++k) {
    const F size = block.at[k] * to_size;
    x[k] = (block.at[k] - origin) * to_unit;
    cost[k] = sqrt(fma(size, size, mean_square)) * importance[k];
    sum_c = sum_c + cost[k];
    sum_x = fma(cost[k], x[k], sum_x);
  }

  F best = zeros(), scale = splat(1 / Values::kPeak), minimum = zeros();
  for (int candidate = 0; candidate < Values::kCandidates; ++candidate) {
    const float gain = Values::kPeak * (Values::kFirst + Values::kStep * float(candidate));
    const F shift =
        splat((Values::kPeak - gain) / 2);  // With a minimum, the grid stretches about its middle.
    F sum_q = zeros(), sum_qq = zeros(), sum_qx = zeros();
    for (int k = 0; k < kBlockCols; ++k) {
      const F q = Values::nearest(kMinimum ? fma(x[k], splat(gain), shift) : x[k] * gain),
              weighted = cost[k] * q;
      if constexpr (kMinimum) sum_q = sum_q + weighted;
      sum_qq = fma(weighted, q, sum_qq);
      sum_qx = fma(weighted, x[k], sum_qx);
    }
    const F mean_q = sum_q * inverse(sum_c), covariance = sum_qx - mean_q * sum_x;
    const F slope = covariance * inverse(sum_qq - mean_q * sum_q), explained = slope * covariance;
    scale = if_less(best, explained, slope, scale);
    if constexpr (kMinimum)
      minimum = if_less(best, explained, sum_x * inverse(sum_c) - slope * mean_q, minimum);
    best = max(explained, best);
  }
  return {scale * peak, fma(minimum, peak, origin)};
}

// Stores 8-bit codes. Ties round away from zero, which makes the codes those of GGUF's Q8_0.
template <class Codec>
void write_bytes(u8* out, const Columns& block, F scale) {
  const F gain = inverse(scale);
  write_codes<Codec>(out, [&](int k) {
    const F x = block.at[k] * gain;
    return truncate(x + with_sign(splat(0.49999997f), x)) + splat_int(128);
  });
}

// Packs one block, and returns false if its values are too large for the format.
template <class Codec>
bool pack_block(u8* out, const Columns& block, const float* importance) {
  if constexpr (std::is_same_v<Codec, Half<kF16>> || std::is_same_v<Codec, Half<kBF16>>) {
    for (int k = 0; k < kBlockCols; ++k) store(Array{out + 2 * kLanes * k, Codec::kDType}, block.at[k]);
    return max_of(block.largest()) <= (Codec::kDType == kF16 ? kMaxF16 : 0x1.fep127f);
  } else if constexpr (std::is_same_v<Codec, Uniform<8, false>>) {
    const F scale = block.largest() / splat(127);
    store_f16(out, scale);
    write_bytes<Codec>(out, block, scale);
    return fits_f16(scale);
  } else {
    using Values = Grid<Codec>;
    constexpr bool kMinimum = Codec::kHeader == 64;
    const Fit fit = search<Values, kMinimum>(block, importance);
    store_f16(out, fit.scale);
    if constexpr (kMinimum) store_f16(out + 32, fit.minimum);
    const F gain = inverse(rounded_to_f16(fit.scale)), minimum = rounded_to_f16(fit.minimum);
    auto code = [&](int k) { return Values::code(Values::nearest((block.at[k] - minimum) * gain)); };
    if constexpr (Codec::kInteger) {
      write_codes<Codec>(out, code);
    } else {
      for (int k = 0; k < kBlockCols; ++k) store_i8(out + Codec::kHeader + kLanes * k, code(k));
    }
    return fits_f16(fit.scale) && fits_f16(fit.minimum);
  }
}

template <class Codec>
Status pack_panel(const Linear& target, Array source, const float* importance, i64 panel) {
  constexpr bool kRowScale = std::is_same_v<Codec, W8A8>;
  u8* out = panel_of<Codec>(target, panel);
  F row_scale = zeros();
  if constexpr (kRowScale) {
    for (i64 col = 0; col < target.cols; col += kBlockCols)
      row_scale = max(row_scale, Columns(target, source, panel, col).largest() / splat(127));
    store_int(out, bits(row_scale));
  }
  out += Codec::kPanelHeader;
  for (i64 col = 0; col < target.cols; col += kBlockCols, out += Codec::kBytes) {
    const Columns block(target, source, panel, col);
    if (!block.finite()) return kNotFinite;
    if constexpr (kRowScale) {
      write_bytes<Codec>(out, block, row_scale);
    } else {
      float weights[kBlockCols];
      for (int k = 0; k < kBlockCols; ++k)
        weights[k] = col + k >= target.cols ? 0 : importance ? importance[col + k] : 1;
      if (!pack_block<Codec>(out, block, weights)) return kTooLarge;
    }
  }
  return kDone;
}

inline Status quantize(const Linear& target, Array source, const float* importance, int threads) {
  std::atomic<Status> result{kDone};
  with_codec(target.format, [&](auto codec) {
    Team::run(threads, [&](Team& team) {
      team.each(ceil_div(target.rows, kLanes), [&](i64 panel) {
        using Codec = decltype(codec);
        Status status = kBadFormat;
        if constexpr (std::is_same_v<Codec, Rot4> || std::is_same_v<Codec, Rot3>) {
          status = pack_rotated_panel<Codec>(target, source, importance, panel);
        } else if constexpr (!Codec::kSuperBytes && !std::is_same_v<Codec, Mxfp4>) {
          status = pack_panel<Codec>(target, source, importance, panel);
        }
        if (status) result = status;
      });
    });
  });
  return result;
}

}  // namespace
}  // namespace lb
