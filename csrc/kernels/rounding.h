// Rounds activations to the blocks of bytes that a weight format multiplies with.
#pragma once

#include "codecs.h"
#include "rotation.h"
#include "rows.h"

namespace lb {
namespace {

// An integer sum that starts from these bits is also the float kBias + sum, which saves converting it.
constexpr std::int32_t kBiasBits = 0x4b400000;
constexpr float kBias = 3 << 22;

struct RoundedBlock {
  std::int8_t codes[kBlockCols];
  float scale;   // It has 22 significant bits, so that `unbias` is exact.
  float unbias;  // -kBias * scale. Inputs beyond 3e33 overflow it, and then count as infinite.
  union {
    std::int32_t offset;  // Any bias, and -zero * (sum of codes), which cancels the weights' zero point.
    float sum;            // scale * (sum of codes), for weights with a minimum instead
  };
};

// A block's sum is below 32 * 255 * 127, so it fits the 22 bits beneath the bias. A whole row's may not.
template <class Codec>
constexpr bool kBiased = kFmaRoundsOnce && !Codec::kRowScale && !(kBytesSaturate && Codec::kRotated);

template <class Codec>
LB_INLINE int first_sum(const RoundedBlock& input) {
  return !Codec::kHasMinimum ? input.offset : kBiased<Codec> ? kBiasBits : 0;
}

// A block's integer sums, which started from `first_sum`, times the activations' scale.
template <class Codec>
LB_INLINE F scaled_sums(I sums, const RoundedBlock& input) {
  return kBiased<Codec> ? fma(from_bits(sums), splat(input.scale), splat(input.unbias))
                        : to_float(sums) * input.scale;
}

// Where products of full bytes saturate, a token's block is followed by a second one of flips, and its own
// codes are magnitudes. A weight's code XOR 0x80 is its value w, and XOR 0x7f is -w - 1: so the flip moves
// the activation's sign onto the weight, and `offset`, the negative activations' magnitudes, cancels the -1.
template <class Codec>
constexpr bool kFlipped = kBytesSaturate && Codec::kMaxCode > 128;

class Rounding {
 public:
  // With kPerHalf a token's block is followed by a second one, which describes the second half of its codes.
  enum Kind { kNone, kPerBlock, kPerHalf, kRotated, kPerToken };

  Rounding() = default;
  explicit Rounding(const Linear& linear) : linear_(&linear) {
    with_codec(linear.format, [&](auto codec) {
      using Codec = decltype(codec);
      if constexpr (Codec::kInteger) {
        kind_ = Codec::kRowScale    ? kPerToken
                : Codec::kRotated   ? kRotated
                : Codec::kParts > 1 ? kPerHalf
                                    : kPerBlock;
        zero_ = Codec::kZero;
        bias_ = kBiased<Codec> ? kBiasBits : 0;
        flipped_ = kFlipped<Codec>;
      }
    });
  }

  // The same for another linear of this format.
  Rounding of(const Linear& linear) const {
    Rounding made = *this;
    made.linear_ = &linear;
    return made;
  }

  const Linear& linear() const { return *linear_; }
  Kind kind() const { return kind_; }
  // How many RoundedBlocks hold 32 numbers.
  LB_INLINE i64 span() const { return flipped() || kind_ == kPerHalf ? 2 : 1; }

  bool agrees_with(const Rounding& other) const {
    if (kind_ != other.kind_ || zero_ != other.zero_) return false;
    const Linear &a = *linear_, &b = *other.linear_;
    auto same = [&](const auto* x, const auto* y) {
      return x == y || (x && y && !std::memcmp(x, y, a.cols * sizeof *x));
    };
    if (kind_ == kPerToken && *a.static_scale != *b.static_scale) return false;
    return kind_ == kPerToken || kind_ == kRotated ? same(a.input_scale, b.input_scale)
                                                   : same(a.input_order, b.input_order);
  }

  // Rounds [count][32] numbers, of which row i is block `first_block + i * block_step` of its token. The
  // blocks' scales and sums are worked out together, one in each lane.
  LB_INLINE void round_blocks(const float* values, i64 count, i64 first_block, i64 block_step,
                              RoundedBlock* const* out) const {
    alignas(64) float rotated[kLanes * kBlockCols];
    F sizes[kLanes], first_sums[kLanes], second_sums[kLanes];
    for (i64 i = 0; i < count; ++i) {
      const float* block = values + i * kBlockCols;
      sizes[i] = kind_ == kRotated
                     ? rotate(block, (first_block + i * block_step) * kBlockCols, rotated + i * kBlockCols)
                     : max(abs(load(block)), abs(load(block + kLanes)));
    }
    if (kind_ == kRotated) values = rotated;
    for (i64 i = count; i < kLanes; ++i) sizes[i] = first_sums[i] = second_sums[i] = zeros();
    F scales = max_of_each(sizes) * (1 / 127.f);
    float gains[kLanes];
    store(gains, inverse(scales));
    const bool has_halves = kind_ == kPerHalf, has_pairs = kBytesSaturate && kind_ == kRotated;
    for (i64 i = 0; i < count; ++i) {
      const F low = write_codes(out[i], 0, load(values + i * kBlockCols) * gains[i]),
              high = write_codes(out[i], kLanes, load(values + i * kBlockCols + kLanes) * gains[i]);
      if (has_halves || has_pairs) {
        first_sums[i] = has_halves ? low : blend<2>(low + high, zeros());
        second_sums[i] = has_halves ? high : blend<2>(zeros(), low + high);
      } else {
        first_sums[i] = low + high;
      }
    }
    if (kind_ == kRotated) scales = scales * kRotationGain;
    const F sums = sum_of_each(first_sums);
    if (has_pairs) {
      const F others = sum_of_each(second_sums);
      const I offsets = (offsets_for(sums) & 0xffff) | shift_left(offsets_for(others), 16);
      return describe(out, 0, count, scales, sums + others, offsets);
    }
    describe(out, 0, count, scales, sums, offsets_for(sums));
    if (!has_halves) return;
    const F others = sum_of_each(second_sums);
    describe(out, 1, count, scales, others, offsets_for(others));
  }

  // Rounds a whole token into blocks that lie `stride` apart. The first of them describes it.
  void round_token(Array from, RoundedBlock* out, i64 stride) const {
    const i64 cols = linear_->cols;
    const Array smoothing = floats(linear_->input_scale);
    auto smoothed = [&](i64 i) LB_LAMBDA { return load(from, i, cols) * load(smoothing, i, cols); };
    float scale = *linear_->static_scale;
    if (scale == 0) {
      F largest = zeros();
      for (i64 i = 0; i < cols; i += kLanes) largest = max(largest, abs(smoothed(i)));
      scale = max_of(largest) * (1 / 127.f);
    }
    const float gain = inverse(scale);
    F sums = zeros();
    for (i64 i = 0; i < round_up(cols, kBlockCols); i += kLanes)
      sums = sums +
             write_codes(out + i / kBlockCols * stride, i % kBlockCols, clamp(smoothed(i) * gain, -127, 127));
    sums = splat(sum_of(sums));
    describe(&out, 0, 1, splat(scale), sums, offsets_for(sums));
  }

 private:
  LB_INLINE bool flipped() const { return kBytesSaturate && flipped_; }

  // Scales and rotates a block, and returns the sizes whose largest sets its scale. Few blocks are so flat
  // that NarrowDot's limit is among them. Rounding may add 1/2 to each of the sixteen sizes under that limit.
  LB_INLINE F rotate(const float* block, i64 column, float* rotated) const {
    const Array scales = floats(linear_->input_scale);
    F low = load(block) * load(scales, column, linear_->cols),
      high = load(block + kLanes) * load(scales, column + kLanes, linear_->cols);
    rotate_block(low, high);
    store(rotated, low);
    store(rotated + kLanes, high);
    F halves = abs(low) + abs(high);
    halves = halves + swap_lanes<8>(halves);
    halves = halves + swap_lanes<4>(halves);
    halves = halves + swap_lanes<1>(halves);
    return max(halves * (127.f / (1023 - 8)), max(abs(low), abs(high)));
  }

  // Returns the codes that count towards the offset.
  LB_INLINE F write_codes(RoundedBlock* out, i64 at, F values) const {
    const F codes = round(values);
    store_i8(out->codes + at, truncate(flipped() ? abs(codes) : codes));
    if (!flipped()) return codes;
    store_i8(out[1].codes + at, truncate(if_less(codes, zeros(), splat(127), splat(-128))));
    return min(zeros(), codes);
  }

  LB_INLINE I offsets_for(F sums) const {
    return truncate(sums * float(flipped() ? -1 : -zero_)) + splat_int(bias_);
  }

  // A NaN or an infinity among a block's inputs makes its sum NaN. That goes into the scale, and so reaches
  // the output.
  LB_INLINE void describe(RoundedBlock* const* out, int half, i64 count, F scales, F sums, I offsets) const {
    scales = from_bits((bits(scales) + splat_int(2)) & ~3) + sums * 0.f;
    float fields[3][kLanes];
    store(fields[0], scales);
    store(fields[1], scales * -kBias);
    store_int(fields[2], zero_ ? offsets : bits(scales * sums));
    for (i64 i = 0; i < count; ++i) {
      out[i][half].scale = fields[0][i];
      out[i][half].unbias = fields[1][i];
      std::memcpy(&out[i][half].offset, fields[2] + i, sizeof(float));
    }
  }

  const Linear* linear_ = nullptr;
  Kind kind_ = kNone;
  int zero_ = 0, bias_ = 0;
  bool flipped_ = false;
};

}  // namespace
}  // namespace lb
