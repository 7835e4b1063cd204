// A matmul's activations, in the form that its weight format multiplies with.
#pragma once

#include "../scratch.h"
#include "codecs.h"
#include "rotation.h"
#include "rows.h"

namespace lb {
namespace {

// The tokens that one pass over the weights serves: as many as have their sums in registers.
constexpr int kTileTokens = kManyRegisters ? 6 : 4;

struct RoundedBlock {
  std::int8_t codes[kBlockCols];
  float scale;
  union {
    std::int32_t offset;  // -zero * (sum of codes), which cancels the weights' zero point
    float sum;            // scale * (sum of codes), for weights with a minimum instead
  };
};

// Where products of full bytes saturate, a token's block is followed by a second one of flips, and its own
// codes are magnitudes. A weight's code XOR 0x80 is its value w, and XOR 0x7f is -w - 1: so the flip moves
// the activation's sign onto the weight, and `offset`, the negative activations' magnitudes, cancels the -1.
template <class Codec>
constexpr bool kFlipped = kBytesSaturate && Codec::kMaxCode > 128;

class Input {
 public:
  // With kPerHalf a token's block is followed by a second one, which describes the second half of its codes.
  enum Kind { kFloats, kPerBlock, kPerHalf, kRotated, kPerToken };

  Input() = default;
  explicit Input(const Linear& linear) : linear_(&linear), blocks_(blocks_in(linear.cols)) {
    with_codec(linear.format, [&](auto codec) {
      using Codec = decltype(codec);
      if constexpr (Codec::kInteger) {
        kind_ = Codec::kRowScale    ? kPerToken
                : Codec::kRotated   ? kRotated
                : Codec::kParts > 1 ? kPerHalf
                                    : kPerBlock;
        zero_ = Codec::kZero;
        flipped_ = kFlipped<Codec>;
      }
    });
  }

  static i64 tile_for(i64 tokens) {
    return lesser(kTileTokens, ceil_div(tokens, greater(1, ceil_div(tokens, kTileTokens))));
  }

  void allocate(Arena& arena, i64 tokens, bool is_private) {
    tile_ = tile_for(tokens);
    // The odd vector keeps rows of a power-of-two width out of each other's cache sets.
    stride_ = blocks_ * kBlockCols + kLanes;
    if (kind_ == kFloats) {
      floats_ = is_private ? arena.take_own<float>(stride_) : arena.take<float>(tokens * stride_);
    } else if (tokens) {
      const i64 count = round_up(tokens, tile_) * blocks_ * span();
      rounded_ = is_private ? arena.take_own<RoundedBlock>(count) : arena.take<RoundedBlock>(count);
    }
  }

  // An input of its own for some tokens of one expert, in this one's room from token `first` on. It may take
  // the room of up to kTileTokens - 1 tokens more.
  Input part(const Linear& expert, i64 first, i64 tokens) const {
    Input made = *this;
    made.linear_ = &expert;
    made.tile_ = tile_for(tokens);
    kind_ == kFloats ? void(made.floats_ += first * stride_)
                     : void(made.rounded_ += first * blocks_ * span());
    return made;
  }

  Kind kind() const { return kind_; }
  i64 tile() const { return tile_; }
  i64 stride() const { return stride_; }
  float* row(i64 token) const { return floats_ + token * stride_; }
  // The tokens of a tile are interleaved block by block, so that a tile reads one stream.
  RoundedBlock* blocks(i64 token) const {
    return rounded_ + (token / tile_ * tile_ * blocks_ + token % tile_) * span();
  }
  i64 block_stride() const { return tile_ * span(); }

  bool serves(const Input& other) const {
    if (kind_ != other.kind_ || zero_ != other.zero_) return false;
    const Linear &a = *linear_, &b = *other.linear_;
    auto same = [&](const auto* x, const auto* y) {
      return x == y || (x && y && !std::memcmp(x, y, a.cols * sizeof *x));
    };
    if (kind_ == kPerToken && *a.static_scale != *b.static_scale) return false;
    return kind_ == kPerToken || kind_ == kRotated ? same(a.input_scale, b.input_scale)
                                                   : same(a.input_order, b.input_order);
  }

  // Whether `put_block` serves a linear. Any other needs the whole row, for its scale or for its order.
  static bool takes_blocks(const Linear& linear) { return linear.format != kW8A8 && !linear.input_order; }

  void put(i64 token, Array from) const {
    const i64 cols = linear_->cols;
    if (kind_ == kPerToken) return put_token(token, from);
    if (linear_->input_order) return put_in_order(token, from);
    const Row row = row_of(token);
    for (i64 i = 0; i < cols; i += kBlockCols)
      put_block(row, i / kBlockCols, load(from, i, cols), load(from, i + kLanes, cols));
  }

  LB_INLINE void put_block(i64 token, i64 block, F low, F high) const {
    put_block(row_of(token), block, low, high);
  }

 private:
  struct Row {
    float* floats;
    RoundedBlock* blocks;
  };

  LB_INLINE bool flipped() const { return kBytesSaturate && flipped_; }
  LB_INLINE i64 span() const { return flipped() || kind_ == kPerHalf ? 2 : 1; }

  LB_INLINE Row row_of(i64 token) const {
    return kind_ == kFloats ? Row{row(token), nullptr} : Row{nullptr, blocks(token)};
  }

  LB_INLINE void put_block(Row row, i64 block, F low, F high) const {
    if (kind_ == kFloats) {
      store(row.floats + block * kBlockCols, low);
      store(row.floats + block * kBlockCols + kLanes, high);
      return;
    }
    RoundedBlock* out = row.blocks + block * block_stride();
    if (kind_ == kRotated) return put_rotated(*out, block * kBlockCols, low, high);
    const float scale = max_of(max(abs(low), abs(high))) * (1 / 127.f), gain = inverse(scale);
    if (kind_ == kPerHalf) return put_halves(out, scale, round(low * gain), round(high * gain));
    describe(*out, scale, sum_of(write_codes(out, low * gain, high * gain)));
  }

  LB_INLINE void put_halves(RoundedBlock* out, float scale, F low, F high) const {
    write_codes(out, low, high);
    describe(out[0], scale, sum_of(low));
    describe(out[1], scale, sum_of(high));
  }

  // Lanes 0 and 2 of the result have the sums over the columns that make up NarrowDot's two halves.
  static LB_INLINE F sums_by_pair(F a) {
    a = a + swap_lanes<8>(a);
    a = a + swap_lanes<4>(a);
    return a + swap_lanes<1>(a);
  }

  // Few rotated blocks are so flat that NarrowDot's limit, and not their largest number, sets the scale.
  // Rounding may add 1/2 to each of the sixteen sizes under that limit.
  LB_INLINE void put_rotated(RoundedBlock& out, i64 column, F low, F high) const {
    const Array scales = floats(linear_->input_scale);
    low = low * load(scales, column, linear_->cols);
    high = high * load(scales, column + kLanes, linear_->cols);
    rotate_block(low, high);
    const F limited = sums_by_pair(abs(low) + abs(high)) * (127.f / (1023 - 8));
    const float scale = max_of(max(limited, max(abs(low), abs(high)))) * (1 / 127.f), gain = inverse(scale);
    low = round(low * gain);
    high = round(high * gain);
    store_i8(out.codes, truncate(low));
    store_i8(out.codes + kLanes, truncate(high));
    float sums[kLanes];
    store(sums, sums_by_pair(low + high));
    describe(out, scale * kRotationGain, sums[0] + sums[2]);
    if (kBytesSaturate && !std::isnan(out.scale)) {
      const std::int16_t offsets[] = {std::int16_t(-zero_ * int(sums[0])),
                                      std::int16_t(-zero_ * int(sums[2]))};
      std::memcpy(&out.offset, offsets, sizeof offsets);
    }
  }

  LB_NOINLINE void put_in_order(i64 token, Array from) const {
    const i64 cols = linear_->cols;
    const Row row = row_of(token);
    auto gather = [&](auto zero) LB_LAMBDA {
      const auto* source = static_cast<const decltype(zero)*>(from.data);
      for (i64 i = 0; i < cols; i += kBlockCols) {
        decltype(zero) picked[kBlockCols] = {};
        for (i64 k = 0; k < lesser(kBlockCols, cols - i); ++k)
          picked[k] = source[lesser(std::uint32_t(linear_->input_order[i + k]), cols - 1)];
        put_block(row, i / kBlockCols, load(Array{picked, from.dtype}),
                  load(Array{picked + kLanes, from.dtype}));
      }
    };
    from.dtype == kF32 ? gather(0.f) : gather(std::uint16_t(0));
  }

  // The first block describes the whole token.
  void put_token(i64 token, Array from) const {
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
    RoundedBlock* out = blocks(token);
    F sums = zeros();
    for (i64 i = 0; i < cols; i += kBlockCols)
      sums = sums + write_codes(out + i / kBlockCols * block_stride(), clamp(smoothed(i) * gain, -127, 127),
                                clamp(smoothed(i + kLanes) * gain, -127, 127));
    describe(*out, scale, sum_of(sums));
  }

  // Returns the codes that count towards the offset.
  LB_INLINE F write_codes(RoundedBlock* out, F low, F high) const {
    auto write = [&](int at, F codes) LB_LAMBDA {
      store_i8(out->codes + at, truncate(flipped() ? abs(codes) : codes));
      if (!flipped()) return codes;
      store_i8(out[1].codes + at, truncate(if_less(codes, zeros(), splat(127), splat(-128))));
      return min(zeros(), codes);
    };
    return write(0, round(low)) + write(kLanes, round(high));
  }

  // A NaN or an infinity among the inputs makes `sum` NaN. It goes into the scale, and so reaches the output.
  LB_INLINE void describe(RoundedBlock& out, float scale, float sum) const {
    const bool finite = sum == sum;
    out.scale = finite ? scale : sum;
    if (zero_) {
      out.offset = finite ? -(flipped() ? 1 : zero_) * std::int32_t(sum) : 0;
    } else {
      out.sum = scale * sum;
    }
  }

  const Linear* linear_ = nullptr;
  Kind kind_ = kFloats;
  int zero_ = 0;
  bool flipped_ = false;
  i64 blocks_ = 0, tile_ = 1, stride_ = 0;
  float* floats_ = nullptr;
  RoundedBlock* rounded_ = nullptr;
};

}  // namespace
}  // namespace lb
