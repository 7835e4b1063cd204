// The inner loops of the matmuls. A tile is a few tokens times a few panels, with its sums in registers.
//
// Every output sums its terms in the same order whatever the tile, so a token's result does not depend on the
// tokens beside it or on the number of threads.
#pragma once

#include <type_traits>

#include "inputs.h"

namespace lb {
namespace {

constexpr int kStrip =
    2 * kLanes;  // Two panels are a strip, and a token's sums lie this far from the next's.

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
    each_sum([&](auto t, auto p) LB_LAMBDA { dots[t][p].start(first_sum<Codec>(x[kSpan * t + part])); });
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
          sums[t][p] = fma(scaled_sums<Codec>(dots[t][p].total(), input),
                           scale_of<Codec>(panel, b, own, kPart), sums[t][p]);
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

// A row-major float matrix has no row in a lane, so its products are summed across lanes. `count` is a
// multiple of 4.
template <DType kType, int kTokens>
LB_NOINLINE void dense_tile(const Linear& linear, i64 first_row, int count, const float* x, i64 x_stride,
                            float* out) {
  constexpr int kRows = kManyRegisters ? 4 : 1;
  const i64 cols = linear.cols;
  for (int r = 0; r < count; r += kRows) {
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
LB_NOINLINE void transposed_tile(const Linear& linear, i64 first_row, const float* inputs, i64 x_stride,
                                 i64 tokens, float* out) {
  for (i64 at = 0; at < tokens * kStrip; at += kLanes) store(out + at, zeros());
  for (i64 k = 0; k < linear.cols; ++k) {
    const Array column = advance(linear.weight, k * linear.rows);
    prefetch_far(column.data, (8 * linear.rows + first_row) * size_of(column.dtype));
    const F low = load(column, first_row, linear.rows), high = load(column, first_row + kLanes, linear.rows);
    for (i64 t = 0; t < tokens; ++t) {
      float* sums = out + t * kStrip;
      const F x = splat(inputs[t * x_stride + k]);
      store(sums, fma(low, x, load(sums)));
      store(sums + kLanes, fma(high, x, load(sums + kLanes)));
    }
  }
}

}  // namespace
}  // namespace lb
