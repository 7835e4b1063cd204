// Attention for many tokens: tiles of queries against tiles of keys, with an online softmax.
//
// Each lane is a query, so the softmax needs no sums across lanes and keys are used as the cache holds them.
#pragma once

#include "attention_view.h"

namespace lb {
namespace {

class ManyTokenAttention {
 public:
  explicit ManyTokenAttention(const AttentionView& view)
      : a_(view), vectors_(ceil_div(view.rows, kLanes)), tiles_(ceil_div(view.rows, kQueries)) {}

  // A task is a KV head and a tile of its rows.
  i64 tasks() const { return a_.op.kv_heads * tiles_; }
  i64 multiplies_per_task() const {
    const i64 keys =
        a_.causal() && a_.op.window ? lesser(a_.keys - kQueries, a_.op.window) + kQueries : a_.keys;
    return 2 * kQueries * keys * a_.cache.dim;
  }
  i64 scratch_floats() const {
    const CacheView& cache = a_.cache;
    return (cache.query_dim + cache.dim + 2 * kKeys) * kQueries + kKeys * cache.query_dim;
  }

  void run(i64 task, float* scratch) const {
    const CacheView& cache = a_.cache;
    Tile tile;
    tile.kv_head = task / tiles_;
    // Late queries see the most keys. They go first, so that the stage ends on short tasks.
    const i64 number = tiles_ - 1 - task % tiles_;
    tile.first_row = first_row_of(number);
    tile.rows = first_row_of(number + 1) - tile.first_row;
    tile.vectors = ceil_div(tile.rows, kLanes);
    tile.queries = scratch;
    tile.sums = tile.queries + cache.query_dim * kQueries;
    tile.scores = tile.sums + cache.dim * kQueries;
    tile.mask = tile.scores + kKeys * kQueries;
    tile.decoded = tile.mask + kKeys * kQueries;
    start(tile);
    if (task + 1 < tasks()) fetch_queries(task + 1);

    const i64 last_row = tile.first_row + tile.rows - 1, end = a_.end_key(last_row);
    const i64 open_from = a_.first_key(last_row), open_to = a_.end_key(tile.first_row);
    // Tiles of keys begin at fixed tokens, so a token's bits do not depend on where its prompt was cut.
    const i64 first = a_.first_key(tile.first_row);
    for (i64 from = first - (a_.first_token + first) % kKeys; from < end; from += kKeys) {
      const i64 key = greater(0, from), count = lesser(from + kKeys, end) - key;
      const bool edge = key < open_from || key + count > open_to || key < a_.hiding_end();
      const Seen seen = a_.mask.entries.data ? read_mask(tile, key)
                        : edge               ? draw_mask(tile, key, count)
                                             : kAll;
      if (seen == kNone) continue;
      multiply<false>(tile, tile.scores, decode<true>(tile, key, count), cache.query_dim, 1,
                      round_up(count, kAtOnce), tile.queries, cache.query_dim);
      soften(tile, count, seen == kSome);
      multiply<true>(tile, tile.sums, decode<false>(tile, key, count), 1, cache.dim, cache.dim, tile.scores,
                     count);
    }
    finish(tile);
  }

 private:
  static constexpr int kQueries = 64, kKeys = 48, kAtOnce = 4, kVectorsAtOnce = kManyRegisters ? 4 : 1;
  enum Seen { kNone, kSome, kAll };

  // The matrices are [channel or key][query], but for `decoded`, which is [key][channel].
  struct Tile {
    i64 kv_head, first_row, rows, vectors;
    float *queries, *sums, *scores, *mask, *decoded;
    float top[kQueries], total[kQueries], fade[kQueries], first_key[kQueries], end_key[kQueries];
    Array mask_rows[kQueries];
  };

  // The tiles are of nearly equal height, since a low one would leave the multipliers idle.
  i64 first_row_of(i64 tile) const { return lesser(a_.rows, tile * vectors_ / tiles_ * kLanes); }

  LB_INLINE void fetch_queries(i64 task) const {
    const i64 number = tiles_ - 1 - task % tiles_, first = first_row_of(number);
    a_.each_row(task / tiles_, first, first_row_of(number + 1) - first,
                [&](i64, i64 token, i64 head) LB_LAMBDA {
                  for (i64 at = 0; at < a_.op.head_dim * i64(sizeof(float)); at += 64)
                    prefetch_to_write(a_.head(token, head), at);
                });
  }

  // Lanes past the last row repeat it.
  LB_NOINLINE void start(Tile& tile) const {
    auto row_at = [&](i64 lane) { return tile.first_row + lesser(lane, tile.rows - 1); };
    for (i64 q = 0; q < tile.vectors * kLanes; q += kLanes) {
      const i64 count = lesser(kLanes, tile.rows - q), width = a_.cache.query_dim;
      a_.prepare_queries(tile.kv_head, tile.first_row + q, count, tile.decoded);
      for (i64 d = 0; d < width; d += kLanes)
        transpose([&](int i) LB_LAMBDA { return load(tile.decoded + lesser(i, count - 1) * width + d); },
                  [&](int i, F column) LB_LAMBDA { store(tile.queries + (d + i) * kQueries + q, column); });
      for (i64 d = 0; d < a_.cache.dim; ++d) store(tile.sums + d * kQueries + q, zeros());
      store(tile.top + q, splat(kNoScore));
      store(tile.total + q, zeros());
    }
    for (i64 q = 0; q < tile.vectors * kLanes; ++q) {
      tile.first_key[q] = float(a_.first_key(row_at(q)));
      tile.end_key[q] = float(a_.end_key(row_at(q)));
      if (a_.mask.entries.data) tile.mask_rows[q] = a_.mask_row(tile.kv_head, row_at(q));
    }
  }

  Seen draw_mask(Tile& tile, i64 first, i64 count) const {
    const F hidden = splat(-kInfinity);
    for (i64 key = 0; key < count; ++key) {
      const F at = splat(a_.is_hidden(first + key) ? kInfinity : float(first + key));
      for (i64 q = 0; q < tile.vectors * kLanes; q += kLanes) {
        const F before_end = if_less(at, load(tile.end_key + q), zeros(), hidden);
        store(tile.mask + key * kQueries + q, if_less(at, load(tile.first_key + q), hidden, before_end));
      }
    }
    return kSome;
  }

  Seen read_mask(Tile& tile, i64 first) const {
    F highest = splat(-kInfinity), largest = zeros();
    for (i64 q = 0; q < tile.rows; ++q) {
      for (i64 key = 0; key < kKeys; key += kLanes) {
        const F mask = a_.mask_at(tile.mask_rows[q], first + key);
        highest = max(highest, mask);
        largest = max(largest, abs(mask));
      }
    }
    if (max_of(highest) == -kInfinity) return kNone;
    if (max_of(largest) == 0) return kAll;
    for (i64 q = 0; q < tile.vectors * kLanes; q += kLanes)
      for (i64 key = 0; key < kKeys; key += kLanes)
        transpose([&](int i) LB_LAMBDA { return a_.mask_at(tile.mask_rows[q + i], first + key); },
                  [&](int i, F column) LB_LAMBDA { store(tile.mask + (key + i) * kQueries + q, column); });
    return kSome;
  }

  // Keys or values as floats. Keys are filled up to a multiple of kAtOnce with copies of the last.
  template <bool kKeyRows>
  LB_NOINLINE const float* decode(Tile& tile, i64 first, i64 count) const {
    const CacheView& cache = a_.cache;
    const RowRing rows =
        (kKeyRows ? cache.key_rows(tile.kv_head) : cache.value_rows(tile.kv_head)).from(first);
    if (cache.format == kCacheF32 && count % kAtOnce == 0 && count <= rows.wrap)
      return reinterpret_cast<const float*>(rows.first);
    const i64 dim = cache.dim, width = kKeyRows ? cache.query_dim : dim;
    with_rows(cache.format, [&](auto format) {
      using Rows = decltype(format);
      float* out = tile.decoded;
      for (i64 key = 0; key < round_up(count, kAtOnce); ++key, out += width) {
        const u8* row = rows.at(lesser(key, count - 1));
        for (i64 at = 0; at < rows.stride; at += 64) prefetch_far(row, kKeys * rows.stride + at);
        const F scale = Rows::kRowScale ? splat_bf16(row + dim) : splat(1);
        for (i64 d = 0; d < dim; d += kLanes) store(out + d, Rows::read(row, d, dim) * scale);
        for (i64 d = dim; d < width; d += kLanes) store(out + d, cache.read_outliers(row, d));
      }
    });
    return tile.decoded;
  }

  // out[i] = sum over k of left[i * i_stride + k * k_stride] * right[k], onto the faded out[i] if kOnto.
  template <bool kOnto>
  static LB_NOINLINE void multiply(const Tile& tile, float* out, const float* left, i64 i_stride,
                                   i64 k_stride, i64 count, const float* right, i64 depth) {
    for (i64 v = 0; v < tile.vectors; v += kVectorsAtOnce) {
      with_count<kVectorsAtOnce>(tile.vectors - v, [&](auto vectors) {
        constexpr int kVectors = decltype(vectors)::value;
        for (i64 i = 0; i < count; i += kAtOnce) {
          F sums[kAtOnce][kVectors];
          float* corner = out + i * kQueries + v * kLanes;
          auto each_sum = [&](auto body) LB_LAMBDA {
            unroll<kAtOnce * kVectors>([&](auto n) LB_LAMBDA {
              body(sums[n / kVectors][n % kVectors], n / kVectors, n % kVectors * kLanes);
            });
          };
          each_sum([&](F& sum, int row, int q) LB_LAMBDA {
            sum = kOnto ? load(corner + row * kQueries + q) * load(tile.fade + v * kLanes + q) : zeros();
          });
          const float *a = left + i * i_stride, *b = right + v * kLanes;
          for (i64 k = 0; k < depth; ++k, a += k_stride, b += kQueries)
            each_sum([&](F& sum, int row, int q)
                         LB_LAMBDA { sum = fma(splat(a[row * i_stride]), load(b + q), sum); });
          each_sum([&](F& sum, int row, int q) LB_LAMBDA { store(corner + row * kQueries + q, sum); });
        }
      });
    }
  }

  // Scores to weights. `fade` is what the sums so far shrink by under the new maximum.
  LB_NOINLINE void soften(Tile& tile, i64 count, bool use_mask) const {
    for (i64 q = 0; q < tile.vectors * kLanes; q += kLanes) {
      float* const scores = tile.scores + q;
      const i64 end = count * kQueries;
      if (a_.op.softcap)
        for (i64 at = 0; at < end; at += kQueries) store(scores + at, a_.capped(load(scores + at)));
      if (use_mask)
        for (i64 at = 0; at < end; at += kQueries)
          store(scores + at, masked(load(scores + at), load(tile.mask + q + at)));
      F top = load(tile.top + q), total = zeros();
      F others = top;
      for (i64 at = 0, last = end - kQueries; at <= last; at += kQueries, last -= kQueries) {
        top = max(load(scores + at), top);
        others = max(load(scores + last), others);
      }
      top = max(others, top);
      for (i64 at = 0; at < end; at += kQueries) {
        const F weight = exp_of_negative(load(scores + at) - top);
        store(scores + at, weight);
        total = total + weight;
      }
      const F fade = exp_of_negative(load(tile.top + q) - top);
      store(tile.fade + q, fade);
      store(tile.total + q, fma(load(tile.total + q), fade, total));
      store(tile.top + q, top);
    }
  }

  LB_NOINLINE void finish(Tile& tile) const {
    const i64 dim = a_.cache.dim;
    for (i64 q = 0; q < tile.rows; q += kLanes) {
      for (i64 d = 0; d < dim; d += kLanes)
        transpose([&](int i) LB_LAMBDA { return load(tile.sums + (d + i) * kQueries + q); },
                  [&](int i, F row) LB_LAMBDA { store(tile.decoded + i * dim + d, row); });
      a_.each_row(tile.kv_head, tile.first_row + q, lesser(kLanes, tile.rows - q),
                  [&](i64 i, i64 token, i64 head) {
                    a_.finish(tile.decoded + i * dim, tile.top[q + i], tile.total[q + i], token, head);
                  });
    }
  }

  const AttentionView& a_;
  i64 vectors_, tiles_;
};

}  // namespace
}  // namespace lb
