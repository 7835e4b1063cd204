// Thirty-two rows of a linear, made ready once and then multiplied with one batch of tokens after another.
#pragma once

#include "amx_tile.h"

namespace lb {
namespace {

// The codecs that are cheap enough to decode in a tile of several tokens. The others do so for one token
// only.
template <class Codec>
constexpr bool kDecodesInTile =
    !Codec::kInteger || std::is_same_v<Codec, Uniform<4, false>> ||
    std::is_same_v<Codec, Uniform<8, false>> || std::is_same_v<Codec, W8A8> || std::is_same_v<Codec, Rot4>;

// Whether decoding a strip once is cheaper than decoding it in every tile of that many tokens.
template <class Codec>
bool is_worth_expanding(i64 tokens) {
  if (Codec::kBits == 8) return false;
  if (std::is_same_v<Codec, Uniform<4, false>> && kManyRegisters && has_spare_vector_units()) return false;
  return tokens >= 24;
}

constexpr i64 strips_in(i64 rows) { return ceil_div(rows, kStrip); }

class Strip {
 public:
  // The scratch memory that a strip keeps while it lives.
  static constexpr i64 scratch_bytes(i64 cols) {
    return 2 * panel_bytes<Expanded<255, true, 2, false>>(cols);
  }

  Strip() = default;

  // `first_row` is a multiple of 16. While it multiplies its `tokens`, the strip fetches the one below it.
  LB_NOINLINE Strip(const Linear& linear, i64 first_row, const Input& input, i64 tokens, u8* scratch)
      : linear_(&linear),
        input_(&input),
        first_row_(first_row),
        blocks_(blocks_in(linear.cols)),
        tiles_(ceil_div(tokens, input.tile())) {
    with_codec(linear.format, [&](auto codec) {
      using Codec = decltype(codec);
      panel_bytes_ = panel_bytes<Codec>(linear.cols);
      weights_ = panel_of<Codec>(linear, first_row / kLanes);
      panel_stride_ = first_row + kLanes < linear.rows ? panel_bytes_ : 0;  // An odd panel is computed twice.
      if constexpr (Codec::kInteger) {
        const bool is_readable = input.is_for_amx() ? kHoldsBytes<Codec> : kDecodesInTile<Codec>;
        if (!is_readable || is_worth_expanding<Codec>(tokens)) return expand<Codec>(scratch);
      }
      if constexpr (kDecodesInTile<Codec>) multiply_ = &Strip::multiply_packed<Codec>;
    });
    precede(linear, first_row + kStrip);
  }

  // Has it fetch another strip instead, of a matrix of the same format and width.
  void precede(const Linear& linear, i64 first_row) {
    const i64 bytes = greater(0, lesser(2, ceil_div(linear.rows - first_row, kLanes))) * panel_bytes_;
    fetch(static_cast<const u8*>(linear.weight.data) + (bytes ? first_row / kLanes * panel_bytes_ : 0),
          bytes);
  }

  // Has it fetch as much of the next stage's weights as it reads itself.
  void precede(Upcoming& upcoming) {
    if (upcoming.streams != 1) return;
    const i64 bytes = greater(0, lesser(2 * panel_bytes_, upcoming.bytes - upcoming.fetched));
    fetch(upcoming.first + lesser(upcoming.fetched, upcoming.bytes), bytes);
    upcoming.fetched += bytes;
  }

  // Has a row-major float matrix work out only that many outputs, a multiple of 4.
  void narrow(int rows) { dense_rows_ = rows; }

  i64 first_row() const { return first_row_; }

  // out[token][0..31] = the outputs with their bias. Those past the linear's last row hold no meaning.
  void multiply(i64 first_token, i64 tokens, float* out) {
    (this->*multiply_)(first_token, tokens, out);
    for (int half = 0; linear_->bias.data && half < kStrip; half += kLanes) {
      const F bias = load(linear_->bias, first_row_ + half, linear_->rows);
      for (i64 at = half; at < tokens * kStrip; at += kStrip) store(out + at, load(out + at) + bias);
    }
  }

 private:
  void fetch(const u8* next, i64 bytes) {
    next_ = next;
    next_bytes_ = bytes;
    step_ = round_up(ceil_div(bytes, 2 * tiles_ * blocks_), 32);
  }

  template <class Codec>
  void expand(u8* scratch) {
    using Wide =
        Expanded<kDotClass<Codec>, Codec::kHasMinimum, Codec::kParts, kBytesSaturate && Codec::kRotated>;
    const i64 blocks = blocks_;
    for (i64 p = 0; p < 2; ++p) {
      const u8 *panel = weights_ + p * panel_stride_, *first = panel + header_bytes<Codec>(blocks);
      for (i64 b = 0; b < blocks; ++b)
        Wide::template fill<Codec>(scratch + (p * blocks + b) * Wide::kBytes, panel, b,
                                   first + b * Codec::kBytes);
    }
    weights_ = scratch;
    panel_stride_ = blocks * Wide::kBytes;
    multiply_ = &Strip::multiply_packed<Wide>;
  }

  // What one pass over that many panels fetches of the next strip.
  Ahead next_share(int panels) {
    const Ahead ahead = fetched_ < next_bytes_ ? Ahead{next_ + fetched_, panels * step_} : Ahead{next_, 0};
    fetched_ += ahead.step * blocks_;
    return ahead;
  }

  template <class Codec>
  void multiply_packed(i64 token, i64 tokens, float* out) {
    const Input& input = *input_;
    for (i64 count, room = input.tile() - token % input.tile(); tokens; room = input.tile()) {
      count = lesser(room, tokens);
      multiply_tile<Codec>(token, count, out);
      token += count, tokens -= count, out += count * kStrip;
    }
  }

  template <class Codec>
  LB_INLINE void multiply_tile(i64 token, i64 tokens, float* out) {
    const Input& input = *input_;
    if constexpr (kBuiltWithAmx && kHoldsBytes<Codec>) {
      if (input.is_for_amx())
        return amx_tile<Codec>(weights_, panel_stride_, blocks_, input.blocks(token), tokens, out,
                               next_share(2));
    }
    with_count<(Codec::kInteger ? kDotTokens : kFloatTokens)>(tokens, [&](auto count) {
      constexpr int kTokens = decltype(count)::value, kPanels = kManyRegisters ? 2 : 1;
      for (int p = 0; p < 2; p += kPanels) {
        const u8* panel = weights_ + p * panel_stride_;
        if constexpr (Codec::kInteger) {
          integer_tile<Codec, kTokens, kPanels>(panel, panel_stride_, blocks_, input.blocks(token),
                                                input.block_stride(), out + p * kLanes, next_share(kPanels));
        } else {
          float_tile<Codec, kTokens, kPanels>(panel, panel_stride_, blocks_, input.row(token), input.stride(),
                                              out + p * kLanes, next_share(kPanels));
        }
      }
    });
  }

  void multiply_dense(i64 first_token, i64 tokens, float* out) {
    const Linear& linear = *linear_;
    const i64 stride = input_->stride();
    const float* x = input_->row(first_token);
    if (linear.transposed) return transposed_tile(linear, first_row_, x, stride, tokens, out);
    for (i64 token = 0; token < tokens; token += kFloatTokens) {
      with_count<kFloatTokens>(tokens - token, [&](auto count) {
        constexpr int kTokens = decltype(count)::value;
        const DType dtype = linear.weight.dtype;
        auto* tile = dtype == kF32   ? dense_tile<kF32, kTokens>
                     : dtype == kF16 ? dense_tile<kF16, kTokens>
                                     : dense_tile<kBF16, kTokens>;
        tile(linear, first_row_, dense_rows_, x + token * stride, stride, out + token * kStrip);
      });
    }
  }

  const Linear* linear_ = nullptr;
  const Input* input_ = nullptr;
  void (Strip::*multiply_)(i64, i64, float*) = &Strip::multiply_dense;
  const u8 *weights_ = nullptr, *next_ = nullptr;
  i64 first_row_ = 0, blocks_ = 0, tiles_ = 0, panel_bytes_ = 0, panel_stride_ = 0;
  i64 next_bytes_ = 0, fetched_ = 0, step_ = 0;
  int dense_rows_ = kStrip;
};

}  // namespace
}  // namespace lb
