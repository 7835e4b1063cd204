// Holds a matmul's activations, as floats or rounded blocks, in the order in which its tiles read them.
#pragma once

#include "../scratch.h"
#include "rounding.h"

namespace lb {
namespace {

// The tokens that one pass over the weights serves: as many as have their sums in registers, or in AMX's.
// Integer tiles have kDotTokens.
constexpr int kFloatTokens = kManyRegisters ? 6 : 4, kAmxTokens = 16;
// The most tokens whose outputs are used together, while they are in the first-level cache.
constexpr int kBatchTokens = kLanes;

// Where up to sixteen blocks go: the first to this token and block, and each other a step further.
struct BlockRun {
  i64 count, token, block, token_step, block_step;
};

class Input {
 public:
  Input() = default;
  explicit Input(const Linear& linear) : rounding_(linear), blocks_(blocks_in(linear.cols)) {}

  // An input may take the room of this many tokens more than it has.
  static i64 spare_tokens(const Arena& arena) { return arena.has_amx() ? kAmxTokens : kDotTokens; }

  void allocate(Arena& arena, i64 tokens, bool is_private) {
    may_use_amx_ = arena.has_amx() && !has_floats() && rounding_.kind() != Rounding::kPerHalf;
    tile_ = tile_for(tokens_ = tokens);
    // The odd vector keeps rows of a power-of-two width out of each other's cache sets.
    stride_ = blocks_ * kBlockCols + kLanes;
    if (has_floats()) {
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
    made.rounding_ = rounding_.of(expert);
    made.tile_ = tile_for(made.tokens_ = tokens);
    has_floats() ? void(made.floats_ += first * stride_) : void(made.rounded_ += first * blocks_ * span());
    return made;
  }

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

  bool serves(const Input& other) const { return rounding_.agrees_with(other.rounding_); }

  // Whether `put_blocks` serves a linear. Any other needs the whole row, for its scale or for its order.
  static bool takes_blocks(const Linear& linear) { return linear.format != kW8A8 && !linear.input_order; }

  void put(i64 token, Array from) const {
    if (rounding_.kind() == Rounding::kPerToken)
      return rounding_.round_token(from, blocks(token), block_stride());
    const i64 cols = rounding_.linear().cols;
    for (i64 block = 0; block < blocks_; block += kLanes) {
      const i64 count = lesser(kLanes, blocks_ - block), first = block * kBlockCols,
                here = lesser(count * kBlockCols, cols - first);
      alignas(64) float copy[kLanes * kBlockCols];
      const float* values = copy;
      if (rounding_.linear().input_order) {
        read_in_order(copy, from, first, here);
      } else if (from.dtype == kF32 && here == count * kBlockCols) {
        values = static_cast<const float*>(from.data) + first;
      } else {
        for (i64 i = 0; i < count * kBlockCols; i += kLanes) store(copy + i, load(from, first + i, cols));
      }
      put_blocks(values, {count, token, block, 0, 1});
    }
  }

  // Takes [count][32] numbers.
  LB_NOINLINE void put_blocks(const float* values, const BlockRun& run) const {
    if (has_floats()) {
      for (i64 i = 0; i < run.count; ++i)
        std::memcpy(row(run.token + i * run.token_step) + (run.block + i * run.block_step) * kBlockCols,
                    values + i * kBlockCols, kBlockCols * sizeof(float));
      return;
    }
    RoundedBlock* out[kLanes];
    find(run, out);
    const i64 next_tile = run.token + tile_ < tokens_ ? blocks_ * block_stride() * i64(sizeof **out) : 0;
    for (i64 i = 0; run.block_step && i < run.count; ++i) prefetch_to_write(out[i], next_tile);
    rounding_.round_blocks(values, run.count, run.block, run.block_step, out);
  }

  // Fetches the memory that one block of a batch's tokens will be put in.
  LB_INLINE void fetch(i64 first_token, i64 tokens, i64 block) const {
    for (i64 token = first_token; !has_floats() && token < first_token + tokens; token += tile_) {
      const RoundedBlock* first = blocks(token) + block * block_stride();
      for (i64 at = 0; at < block_stride() * i64(sizeof *first) + 63; at += 64) prefetch_to_write(first, at);
    }
  }

  // Only after `allocate_rows`.
  LB_INLINE void fetch_row(i64 token) const {
    for (i64 at = 0; !has_floats() && at < blocks_ * span() * i64(sizeof *rounded_); at += 64)
      prefetch(blocks(token), at);
  }

  // Takes a token that an input of the same kind has rounded.
  void copy(i64 token, const Input& from, i64 from_token) const {
    if (has_floats()) return void(std::memcpy(row(token), from.row(from_token), stride_ * sizeof(float)));
    RoundedBlock* to = blocks(token);
    const RoundedBlock* source = from.blocks(from_token);
    for (i64 b = 0; b < blocks_; ++b, to += block_stride(), source += from.block_stride())
      for (i64 i = 0; i < span(); ++i) to[i] = source[i];
  }

 private:
  bool has_floats() const { return rounding_.kind() == Rounding::kNone; }
  i64 span() const { return rounding_.span(); }

  i64 tile_for(i64 tokens) const {
    if (may_use_amx_ && tokens >= kAmxTokens) return kAmxTokens;
    const i64 tiles = ceil_div(tokens, has_floats() ? kFloatTokens : kDotTokens);
    return tiles ? ceil_div(tokens, tiles) : 1;
  }

  LB_INLINE void find(const BlockRun& run, RoundedBlock** out) const {
    RoundedBlock* at = blocks(run.token) + run.block * block_stride();
    const i64 step = run.token_step * span() + run.block_step * block_stride();
    for (i64 i = 0, place = run.token % tile_; i < run.count; ++i, at += step) {
      out[i] = at;
      if ((place += run.token_step) == tile_) place = 0, at += (blocks_ - 1) * block_stride();
    }
  }

  // Fills whole blocks with the inputs of `count` columns.
  LB_NOINLINE void read_in_order(float* values, Array from, i64 first, i64 count) const {
    auto gather = [&](auto zero) LB_LAMBDA {
      const auto* source = static_cast<const decltype(zero)*>(from.data);
      for (i64 i = 0; i < round_up(count, kBlockCols); i += kLanes) {
        decltype(zero) picked[kLanes] = {};
        for (i64 k = 0; k < lesser(kLanes, count - i); ++k)
          picked[k] = source[lesser(std::uint32_t(rounding_.linear().input_order[first + i + k]),
                                    rounding_.linear().cols - 1)];
        store(values + i, load(Array{picked, from.dtype}));
      }
    };
    from.dtype == kF32 ? gather(0.f) : gather(std::uint16_t(0));
  }

  Rounding rounding_;
  bool may_use_amx_ = false;
  i64 blocks_ = 0, tokens_ = 0, tile_ = 1, stride_ = 0;
  float* floats_ = nullptr;
  RoundedBlock* rounded_ = nullptr;
};

}  // namespace
}  // namespace lb
