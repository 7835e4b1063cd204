// A matmul's activations, in the form that its weight format multiplies with.
#pragma once

#include "../scratch.h"
#include "codecs.h"
#include "rotation.h"
#include "rows.h"

namespace lb {
namespace {

// The tokens that one pass over the weights serves: as many as have their sums in registers, or in AMX's.
// Integer tiles have kDotTokens.
constexpr int kFloatTokens = kManyRegisters ? 6 : 4, kAmxTokens = 16;
// The most tokens whose outputs are used together, while they are in the first-level cache.
constexpr int kBatchTokens = kLanes;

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

// Where up to sixteen blocks go: the first to this token and block, and each other a step further.
struct BlockRun {
  i64 count, token, block, token_step, block_step;
};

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
        bias_ = kBiased<Codec> ? kBiasBits : 0;
        flipped_ = kFlipped<Codec>;
      }
    });
  }

  // An input may take the room of this many tokens more than it has.
  static i64 spare_tokens(const Arena& arena) { return arena.has_amx() ? kAmxTokens : kDotTokens; }

  void allocate(Arena& arena, i64 tokens, bool is_private) {
    may_use_amx_ = arena.has_amx() && kind_ != kFloats && kind_ != kPerHalf;
    tile_ = tile_for(tokens_ = tokens);
    // The odd vector keeps rows of a power-of-two width out of each other's cache sets.
    stride_ = blocks_ * kBlockCols + kLanes;
    if (kind_ == kFloats) {
      floats_ = is_private ? arena.take_own<float>(tokens * stride_) : arena.take<float>(tokens * stride_);
    } else if (tokens) {
      // AMX loads a whole tile from whichever token it starts at.
      const i64 count = round_up(tokens, tile_) * blocks_ * span() + may_use_amx_ * kAmxTokens;
      rounded_ = is_private ? arena.take_own<RoundedBlock>(count) : arena.take<RoundedBlock>(count);
    }
  }

  // Room in which each token's blocks lie together, for `copy` to read.
  void allocate_rows(Arena& arena, i64 tokens) {
    allocate(arena, tokens, false);
    tile_ = 1;
  }

  // An input of its own for some tokens of one expert, in this one's room from token `first` on.
  Input part(const Linear& expert, i64 first, i64 tokens) const {
    Input made = *this;
    made.linear_ = &expert;
    made.tile_ = tile_for(made.tokens_ = tokens);
    kind_ == kFloats ? void(made.floats_ += first * stride_)
                     : void(made.rounded_ += first * blocks_ * span());
    return made;
  }

  Kind kind() const { return kind_; }
  i64 tile() const { return tile_; }
  bool is_for_amx() const { return tile_ == kAmxTokens; }
  i64 batch() const { return kBatchTokens / tile_ * tile_; }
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

  // Whether `put_blocks` serves a linear. Any other needs the whole row, for its scale or for its order.
  static bool takes_blocks(const Linear& linear) { return linear.format != kW8A8 && !linear.input_order; }

  void put(i64 token, Array from) const {
    if (kind_ == kPerToken) return put_token(token, from);
    const i64 cols = linear_->cols;
    for (i64 block = 0; block < blocks_; block += kLanes) {
      const i64 count = lesser(kLanes, blocks_ - block), first = block * kBlockCols,
                here = lesser(count * kBlockCols, cols - first);
      alignas(64) float copy[kLanes * kBlockCols];
      const float* values = copy;
      if (linear_->input_order) {
        read_in_order(copy, from, first, here);
      } else if (from.dtype == kF32 && here == count * kBlockCols) {
        values = static_cast<const float*>(from.data) + first;
      } else {
        for (i64 i = 0; i < count * kBlockCols; i += kLanes) store(copy + i, load(from, first + i, cols));
      }
      put_blocks(values, {count, token, block, 0, 1});
    }
  }

  // Rounds [count][32] numbers. The blocks' scales and sums are worked out together, one in each lane.
  LB_NOINLINE void put_blocks(const float* values, const BlockRun& run) const {
    if (kind_ == kFloats) {
      for (i64 i = 0; i < run.count; ++i)
        std::memcpy(row(run.token + i * run.token_step) + (run.block + i * run.block_step) * kBlockCols,
                    values + i * kBlockCols, kBlockCols * sizeof(float));
      return;
    }
    RoundedBlock* out[kLanes];
    find(run, out);
    const i64 next_tile = run.token + tile_ < tokens_ ? blocks_ * block_stride() * i64(sizeof **out) : 0;
    alignas(64) float rotated[kLanes * kBlockCols];
    F sizes[kLanes], first_sums[kLanes], second_sums[kLanes];
    for (i64 i = 0; i < run.count; ++i) {
      const float* block = values + i * kBlockCols;
      if (run.block_step) prefetch_to_write(out[i], next_tile);
      sizes[i] = kind_ == kRotated
                     ? rotate(block, (run.block + i * run.block_step) * kBlockCols, rotated + i * kBlockCols)
                     : max(abs(load(block)), abs(load(block + kLanes)));
    }
    if (kind_ == kRotated) values = rotated;
    for (i64 i = run.count; i < kLanes; ++i) sizes[i] = first_sums[i] = second_sums[i] = zeros();
    F scales = max_of_each(sizes) * (1 / 127.f);
    float gains[kLanes];
    store(gains, inverse(scales));
    const bool has_halves = kind_ == kPerHalf, has_pairs = kBytesSaturate && kind_ == kRotated;
    for (i64 i = 0; i < run.count; ++i) {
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
      return describe(out, 0, run.count, scales, sums + others, offsets);
    }
    describe(out, 0, run.count, scales, sums, offsets_for(sums));
    if (!has_halves) return;
    const F others = sum_of_each(second_sums);
    describe(out, 1, run.count, scales, others, offsets_for(others));
  }

  // Fetches the memory that one block of a batch's tokens will be put in.
  LB_INLINE void fetch(i64 first_token, i64 tokens, i64 block) const {
    for (i64 token = first_token; kind_ != kFloats && token < first_token + tokens; token += tile_) {
      const RoundedBlock* first = blocks(token) + block * block_stride();
      for (i64 at = 0; at < block_stride() * i64(sizeof *first) + 63; at += 64) prefetch_to_write(first, at);
    }
  }

  // Only after `allocate_rows`.
  LB_INLINE void fetch_row(i64 token) const {
    for (i64 at = 0; kind_ != kFloats && at < blocks_ * span() * i64(sizeof *rounded_); at += 64)
      prefetch(blocks(token), at);
  }

  // Takes a token that an input of the same kind has rounded.
  void copy(i64 token, const Input& from, i64 from_token) const {
    if (kind_ == kFloats) return void(std::memcpy(row(token), from.row(from_token), stride_ * sizeof(float)));
    RoundedBlock* to = blocks(token);
    const RoundedBlock* source = from.blocks(from_token);
    for (i64 b = 0; b < blocks_; ++b, to += block_stride(), source += from.block_stride())
      for (i64 i = 0; i < span(); ++i) to[i] = source[i];
  }

 private:
  i64 tile_for(i64 tokens) const {
    if (may_use_amx_ && tokens >= kAmxTokens) return kAmxTokens;
    const i64 tiles = ceil_div(tokens, kind_ == kFloats ? kFloatTokens : kDotTokens);
    return tiles ? ceil_div(tokens, tiles) : 1;
  }

  LB_INLINE bool flipped() const { return kBytesSaturate && flipped_; }
  LB_INLINE i64 span() const { return flipped() || kind_ == kPerHalf ? 2 : 1; }

  LB_INLINE void find(const BlockRun& run, RoundedBlock** out) const {
    RoundedBlock* at = blocks(run.token) + run.block * block_stride();
    const i64 step = run.token_step * span() + run.block_step * block_stride();
    for (i64 i = 0, place = run.token % tile_; i < run.count; ++i, at += step) {
      out[i] = at;
      if ((place += run.token_step) == tile_) place = 0, at += (blocks_ - 1) * block_stride();
    }
  }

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

  // Fills whole blocks with the inputs of `count` columns.
  LB_NOINLINE void read_in_order(float* values, Array from, i64 first, i64 count) const {
    auto gather = [&](auto zero) LB_LAMBDA {
      const auto* source = static_cast<const decltype(zero)*>(from.data);
      for (i64 i = 0; i < round_up(count, kBlockCols); i += kLanes) {
        decltype(zero) picked[kLanes] = {};
        for (i64 k = 0; k < lesser(kLanes, count - i); ++k)
          picked[k] = source[lesser(std::uint32_t(linear_->input_order[first + i + k]), linear_->cols - 1)];
        store(values + i, load(Array{picked, from.dtype}));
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
    for (i64 i = 0; i < blocks_ * kBlockCols; i += kLanes)
      sums = sums + write_codes(out + i / kBlockCols * block_stride(), i % kBlockCols,
                                clamp(smoothed(i) * gain, -127, 127));
    sums = splat(sum_of(sums));
    describe(&out, 0, 1, splat(scale), sums, offsets_for(sums));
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
  Kind kind_ = kFloats;
  int zero_ = 0, bias_ = 0;
  bool flipped_ = false, may_use_amx_ = false;
  i64 blocks_ = 0, tokens_ = 0, tile_ = 1, stride_ = 0;
  float* floats_ = nullptr;
  RoundedBlock* rounded_ = nullptr;
};

}  // namespace
}  // namespace lb
