// Activations times one strip of a weight matrix: two panels, so 32 outputs for each token.
//
// Every output sums its terms in the same order whatever the tile, so a token's result does not depend on the
// tokens beside it or on the number of threads.
#pragma once

#include <type_traits>

#include "inputs.h"

namespace lb {
namespace {

constexpr int kStrip = 2 * kLanes;
// From this many tokens on, decoding a strip once is cheaper than decoding it in every tile.
constexpr i64 kExpandFrom = 24;

// The codecs that are cheap enough to decode in a tile of several tokens. The others do so for one token
// only.
template <class Codec>
constexpr bool kDecodesInTile =
    !Codec::kInteger || std::is_same_v<Codec, Uniform<4, false>> ||
    std::is_same_v<Codec, Uniform<8, false>> || std::is_same_v<Codec, W8A8> || std::is_same_v<Codec, Rot4>;

// Half a block has four groups, so its Dot must not sum more than that in int16.
template <class Codec>
constexpr int kDotClass = dot_class(Codec::kParts > 1 && Codec::kMaxCode < 32 ? 32 : Codec::kMaxCode);
template <class Codec>
using DotFor = std::conditional_t<Codec::kRotated, NarrowDot, Dot<kDotClass<Codec>>>;

// A range of memory that a tile prefetches while it computes: `step` bytes with each block. A tile calls
// `at_block` once per block, and `at_group` with each eighth of each panel's block.
struct Ahead {
  const u8* data;
  i64 step;
  LB_INLINE void at_block(i64 block) const {
    for (i64 line = 0; line < step; line += 64) prefetch(data, block * step + line);
  }
  LB_INLINE void at_group(const u8*, int) const {}
};

template <class Codec, int kTokens, int kPanels, class Fetcher>
LB_NOINLINE void integer_tile(const u8* weights, i64 panel_stride, i64 blocks, const RoundedBlock* x,
                              i64 x_stride, float* out, Fetcher ahead) {
  constexpr int kSpan = kFlipped<Codec> ? 2 : Codec::kParts, kPartGroups = kGroups / Codec::kParts;
  F sums[kTokens][kPanels];
  DotFor<Codec> dots[kTokens][kPanels];
  auto each_sum = [&](auto body) LB_LAMBDA {
    unroll<kTokens>([&](auto t) LB_LAMBDA { unroll<kPanels>([&](auto p) LB_LAMBDA { body(t, p); }); });
  };
  auto start = [&](int part) LB_LAMBDA {
    each_sum([&](auto t, auto p)
                 LB_LAMBDA { dots[t][p].start(Codec::kHasMinimum ? 0 : x[kSpan * t + part].offset); });
  };
  const RoundedBlock* const first = x;
  const u8* block = weights + header_bytes<Codec>(blocks);

  each_sum([&](auto t, auto p) LB_LAMBDA { sums[t][p] = zeros(); });
  if constexpr (Codec::kRowScale) start(0);
  for (i64 b = 0; b < blocks; ++b, block += Codec::kBytes, x += x_stride) {
    ahead.at_block(b);
    unroll<kGroups>([&](auto g) LB_LAMBDA {
      constexpr int kGroup = decltype(g)::value, kPart = kGroup / kPartGroups;
      if constexpr (!Codec::kRowScale && kGroup % kPartGroups == 0) start(kPart);
      I codes[kPanels];
      unroll<kPanels>([&](auto p) LB_LAMBDA {
        ahead.at_group(block + p * panel_stride, kGroup);
        codes[p] = Codec::template group<kGroup>(block + p * panel_stride);
      });
      each_sum([&](auto t, auto p) LB_LAMBDA {
        const I word = splat_word(x[kSpan * t].codes + 4 * kGroup);
        if constexpr (kFlipped<Codec>) {
          dots[t][p].template add_flipped<kGroup>(codes[p], word,
                                                  splat_word(x[kSpan * t + 1].codes + 4 * kGroup));
        } else {
          dots[t][p].template add<kGroup>(codes[p], word);
        }
      });
      if constexpr (!Codec::kRowScale && (kGroup + 1) % kPartGroups == 0) {
        each_sum([&](auto t, auto p) LB_LAMBDA {
          const u8 *panel = weights + p * panel_stride, *own = block + p * panel_stride;
          const RoundedBlock& input = x[kSpan * t + kPart];
          sums[t][p] = fma(to_float(dots[t][p].total()), scale_of<Codec>(panel, b, own, kPart) * input.scale,
                           sums[t][p]);
          if constexpr (Codec::kHasMinimum)
            sums[t][p] = fma(minimum_of<Codec>(panel, b, own, kPart), splat(input.sum), sums[t][p]);
        });
      }
    });
  }
  each_sum([&](auto t, auto p) LB_LAMBDA {
    if constexpr (Codec::kRowScale) {
      const F row_scales = from_bits(load_int(weights + p * panel_stride));
      sums[t][p] = to_float(dots[t][p].total()) * (row_scales * first[kSpan * t].scale);
    }
    store(out + t * kStrip + p * kLanes, sums[t][p]);
  });
}

template <class Codec, int kTokens, int kPanels, class Fetcher>
LB_NOINLINE void float_tile(const u8* block, i64 panel_stride, i64 blocks, const float* x, i64 x_stride,
                            float* out, Fetcher ahead) {
  constexpr bool kScaled = Codec::kHeader > 0;
  F sums[kTokens][kPanels], scaled[kTokens][kPanels];
  auto each_sum = [&](auto body) LB_LAMBDA {
    unroll<kTokens>([&](auto t) LB_LAMBDA { unroll<kPanels>([&](auto p) LB_LAMBDA { body(t, p); }); });
  };
  auto add_group = [&](int group) LB_LAMBDA {
    unroll<kPanels>([&](auto p) LB_LAMBDA { ahead.at_group(block + p * panel_stride, group); });
    unroll<4 * kPanels>([&](auto i) LB_LAMBDA {
      const int k = 4 * group + i / kPanels, p = i % kPanels;
      const F column = Codec::column(block + p * panel_stride, k);
      unroll<kTokens>([&](auto t)
                          LB_LAMBDA { sums[t][p] = fma(column, splat(x[t * x_stride + k]), sums[t][p]); });
    });
  };

  each_sum([&](auto t, auto p) LB_LAMBDA { sums[t][p] = scaled[t][p] = zeros(); });
  for (i64 b = 0; b < blocks; ++b, block += Codec::kBytes, x += kBlockCols) {
    ahead.at_block(b);
    if constexpr (kTokens == 1) {
      unroll<kGroups>(add_group);
    } else {
      for (int group = 0; group < kGroups; ++group) add_group(group);
    }
    if constexpr (kScaled) {
      each_sum([&](auto t, auto p) LB_LAMBDA {
        scaled[t][p] = fma(sums[t][p], Codec::scale(block + p * panel_stride), scaled[t][p]);
        sums[t][p] = zeros();
      });
    }
  }
  each_sum([&](auto t, auto p)
               LB_LAMBDA { store(out + t * kStrip + p * kLanes, kScaled ? scaled[t][p] : sums[t][p]); });
}

// The rows, `stride` numbers apart, that a strip's outputs will be added to or stored in. Each token's part
// is fetched while its sums are made, because no hardware prefetcher follows so long a stride.
struct Destinations {
  Array rows[2];
  i64 stride;

  Destinations from_column(i64 column) const {
    Destinations moved = *this;
    for (Array& each : moved.rows)
      if (each.data) each = advance(each, column);
    return moved;
  }

  LB_INLINE void fetch(i64 first_token, i64 end_token) const {
    for (const Array& each : rows)
      for (i64 token = first_token; each.data && token < end_token; ++token)
        for (int half = 0; half < kStrip; half += kLanes)
          prefetch_far(each.data, (token * stride + half) * size_of(each.dtype));
  }
};

// `next` is the strip that this thread is likely to need next. It is fetched evenly during this one.
template <class Codec>
void multiply_panels(const u8* weights, i64 panel_stride, i64 blocks, const Input& input, i64 tokens,
                     float* out, const u8* next, i64 next_bytes, const Destinations& destinations) {
  const i64 tile = input.tile(), tiles = ceil_div(tokens, tile);
  const i64 step = round_up(ceil_div(next_bytes, 2 * tiles * blocks), 32);
  for (i64 token = 0, fetched = 0; token < tokens; token += tile) {
    destinations.fetch(token, lesser(token + tile, tokens));
    with_count<kTileTokens>(lesser(tile, tokens - token), [&](auto count) {
      constexpr int kTokens = decltype(count)::value, kPanels = kManyRegisters ? 2 : 1;
      for (int p = 0; p < 2; p += kPanels) {
        const Ahead ahead = fetched < next_bytes ? Ahead{next + fetched, kPanels * step} : Ahead{next, 0};
        fetched += ahead.step * blocks;
        const u8* panel = weights + p * panel_stride;
        float* sums = out + token * kStrip + p * kLanes;
        if constexpr (Codec::kInteger) {
          integer_tile<Codec, kTokens, kPanels>(panel, panel_stride, blocks, input.blocks(token),
                                                input.block_stride(), sums, ahead);
        } else {
          float_tile<Codec, kTokens, kPanels>(panel, panel_stride, blocks, input.row(token), input.stride(),
                                              sums, ahead);
        }
      }
    });
  }
}

// A row-major float matrix has no row in a lane, so its products are summed across lanes.
template <DType kType, int kTokens>
LB_NOINLINE void dense_tile(const Linear& linear, i64 first_row, const float* x, i64 x_stride, float* out) {
  constexpr int kRows = kManyRegisters ? 4 : 1;
  const i64 cols = linear.cols;
  for (int r = 0; r < kStrip; r += kRows) {
    F sums[kTokens][kRows];
    Array rows[kRows];
    unroll<kRows>([&](auto i) LB_LAMBDA {
      rows[i] = advance({linear.weight.data, kType}, lesser(first_row + r + i, linear.rows - 1) * cols);
      unroll<kTokens>([&](auto t) LB_LAMBDA { sums[t][i] = zeros(); });
    });
    auto add = [&](i64 k, auto read) LB_LAMBDA {
      unroll<kRows>([&](auto i) LB_LAMBDA {
        const F weights = read(rows[i]);
        unroll<kTokens>([&](auto t)
                            LB_LAMBDA { sums[t][i] = fma(weights, load(x + t * x_stride + k), sums[t][i]); });
      });
    };
    i64 k = 0;
    for (; k + kLanes <= cols; k += kLanes)
      add(k, [&](Array row) LB_LAMBDA { return load(advance(row, k)); });
    if (k < cols) add(k, [&](Array row) LB_LAMBDA { return load(row, k, cols); });
    unroll<kTokens * kRows>([&](auto i) LB_LAMBDA {
      out[i / kRows * kStrip + r + i % kRows] = sum_of(sums[i / kRows][i % kRows]);
    });
  }
}

// A transposed one has a row in each lane, as a packed matrix does.
LB_NOINLINE void multiply_transposed(const Linear& linear, i64 first_row, const Input& input, i64 tokens,
                                     float* out) {
  for (i64 at = 0; at < tokens * kStrip; at += kLanes) store(out + at, zeros());
  for (i64 k = 0; k < linear.cols; ++k) {
    const Array column = advance(linear.weight, k * linear.rows);
    prefetch_far(column.data, (8 * linear.rows + first_row) * size_of(column.dtype));
    const F low = load(column, first_row, linear.rows), high = load(column, first_row + kLanes, linear.rows);
    for (i64 t = 0; t < tokens; ++t) {
      float* sums = out + t * kStrip;
      const F x = splat(input.row(t)[k]);
      store(sums, fma(low, x, load(sums)));
      store(sums + kLanes, fma(high, x, load(sums + kLanes)));
    }
  }
}

inline void multiply_dense(const Linear& linear, i64 first_row, const Input& input, i64 tokens, float* out) {
  if (linear.transposed) return multiply_transposed(linear, first_row, input, tokens, out);
  for (i64 token = 0; token < tokens; token += kTileTokens) {
    with_count<kTileTokens>(tokens - token, [&](auto count) {
      constexpr int kTokens = decltype(count)::value;
      const DType dtype = linear.weight.dtype;
      auto* tile = dtype == kF32   ? dense_tile<kF32, kTokens>
                   : dtype == kF16 ? dense_tile<kF16, kTokens>
                                   : dense_tile<kBF16, kTokens>;
      tile(linear, first_row, input.row(token), input.stride(), out + token * kStrip);
    });
  }
}

// The scratch memory that `multiply_strip` needs.
constexpr i64 expanded_bytes(i64 cols) { return 2 * panel_bytes<Expanded<255, true, 2, false>>(cols); }

// out[token][0..31] = rows first_row.. of the linear, with its bias. `first_row` is a multiple of 16. Outputs
// past the last row hold no meaning.
LB_NOINLINE void multiply_strip(const Linear& linear, i64 first_row, const Input& input, i64 tokens,
                                float* out, u8* expanded, const Destinations& destinations) {
  if (linear.format == kDense) multiply_dense(linear, first_row, input, tokens, out);
  with_codec(linear.format, [&](auto codec) {
    using Codec = decltype(codec);
    const i64 blocks = blocks_in(linear.cols), bytes = panel_bytes<Codec>(linear.cols);
    const u8* weights = panel_of<Codec>(linear, first_row / kLanes);
    const i64 panels_left = ceil_div(linear.rows - first_row, kLanes);
    const i64 stride = panels_left > 1 ? bytes : 0;  // A last, odd panel is computed twice.
    const u8* next = weights + bytes + stride;
    const i64 next_bytes = greater(0, lesser(2, panels_left - 2)) * bytes;
    if constexpr (Codec::kInteger) {
      if (!kDecodesInTile<Codec> || (!Codec::kRowScale && tokens >= kExpandFrom)) {
        using Wide =
            Expanded<kDotClass<Codec>, Codec::kHasMinimum, Codec::kParts, kBytesSaturate && Codec::kRotated>;
        const u8* first = weights + header_bytes<Codec>(blocks);
        for (i64 p = 0; p < 2; ++p)
          for (i64 b = 0; b < blocks; ++b)
            Wide::template fill<Codec>(expanded + (p * blocks + b) * Wide::kBytes, weights + p * stride, b,
                                       first + p * stride + b * Codec::kBytes);
        return multiply_panels<Wide>(expanded, blocks * Wide::kBytes, blocks, input, tokens, out, next,
                                     next_bytes, destinations);
      }
    }
    if constexpr (kDecodesInTile<Codec>)
      multiply_panels<Codec>(weights, stride, blocks, input, tokens, out, next, next_bytes, destinations);
  });
  if (!linear.bias.data) return;
  for (int half = 0; half < kStrip; half += kLanes) {
    const F bias = load(linear.bias, first_row + half, linear.rows);
    for (float* at = out + half; at < out + tokens * kStrip; at += kStrip) store(at, load(at) + bias);
  }
}

}  // namespace
}  // namespace lb
