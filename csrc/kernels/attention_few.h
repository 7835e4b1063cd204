// Attention for a few tokens, straight from the cache's bytes, with a head's channels across the lanes.
//
// Keys are cut into splits at fixed places, which threads take separately. A token's result is therefore
// the same bits whether it is decoded alone or verified among other draft tokens.
#pragma once

#include "attention_view.h"

namespace lb {
namespace {

constexpr i64 kFewTokens = 16;

class FewTokenAttention {
 public:
  FewTokenAttention(const AttentionView& view, float* partials)
      : a_(view),
        splits_(ceil_div(view.keys, kSplit)),
        stride_(view.cache.dim + kLanes),
        partials_(partials) {}

  // A task is a KV head and a split.
  i64 tasks() const { return a_.op.kv_heads * splits_; }
  i64 partial_floats() const { return tasks() * a_.rows * stride_; }

  // A task fetches the later rows as it goes.
  LB_INLINE void prefetch_first_rows(i64 task) const {
    const i64 first = task % splits_ * kSplit, count = lesser(kKeysAhead, a_.keys - first);
    const RowRing keys = a_.cache.key_rows(task / splits_).from(first);
    for (i64 at = 0; at < count * keys.stride; at += 64) prefetch(keys.first, at);
  }

  void run(i64 task) const {
    const i64 kv_head = task / splits_, split = task % splits_;
    with_rows(a_.cache.format, [&](auto format) {
      for (i64 row = 0; row < a_.rows; row += kMostRows) {
        with_count<kMostRows>(a_.rows - row, [&](auto count) {
          attend<decltype(format), decltype(count)::value>(kv_head, split, row);
        });
      }
    });
  }

  // Joins the splits of one token's heads.
  void collect(i64 token, float* out) const {
    const i64 dim = a_.cache.dim;
    for (i64 head = 0; head < a_.op.heads; ++head) {
      const i64 kv_head = head / a_.group, row = token * a_.group + head % a_.group;
      float top = kNoScore, total = 0, sums[kMaxHeadDim];
      for (i64 s = 0; s < splits_; ++s) top = std::fmax(top, partial(kv_head, s, row)[dim]);
      for (i64 d = 0; d < dim; d += kLanes) store(sums + d, zeros());
      for (i64 s = 0; s < splits_; ++s) {
        const float* part = partial(kv_head, s, row);
        const float weight = part[dim] == top ? 1 : std::exp(part[dim] - top);
        total += weight * part[dim + 1];
        for (i64 d = 0; d < dim; d += kLanes)
          store(sums + d, fma(load(part + d), splat(weight), load(sums + d)));
      }
      a_.finish(sums, top, total, head, out);
    }
  }

 private:
  static constexpr i64 kSplit = 256, kKeysAhead = 4 * kLanes;
  static constexpr int kMostRows = kManyRegisters ? 4 : 3, kKeysAtOnce = kManyRegisters ? 4 : 2;
  static constexpr int kVectorsAtOnce = kManyRegisters ? 4 : 2;
  using Weights = float[kSplit];

  // [weighted sums of values][largest score][sum of weights]
  float* partial(i64 kv_head, i64 split, i64 row) const {
    return partials_ + ((kv_head * a_.rows + row) * splits_ + split) * stride_;
  }

  template <class Rows, int kRows>
  LB_NOINLINE void attend(i64 kv_head, i64 split, i64 first_row) const {
    const CacheView& cache = a_.cache;
    const i64 first = split * kSplit, count = lesser(kSplit, a_.keys - first);
    const RowRing keys = cache.key_rows(kv_head).from(first), values = cache.value_rows(kv_head).from(first);
    alignas(64) Weights weights[kRows], value_scales;
    for (i64 key = 0; key < count; key += kLanes) {
      const i64 here = lesser(kLanes, count - key);
      if (first_row == 0) {
        for (i64 line = 0; line < kLanes * cache.key_bytes; line += 64) {
          prefetch(keys.first, (key + kKeysAhead) * cache.key_bytes + line);
          prefetch(values.first, key * cache.value_bytes + line);
        }
      }
      score<Rows, kRows>(a_.query(kv_head, first_row), keys.from(key), here, weights, key);
      if constexpr (Rows::kRowScale) store(value_scales + key, row_scales(values.from(key), here));
    }
    float* out[kRows];
    for (int r = 0; r < kRows; ++r) {
      out[r] = partial(kv_head, split, first_row + r);
      soften(kv_head, first_row + r, first, count, weights[r], out[r] + cache.dim);
      if constexpr (Rows::kRowScale)
        for (i64 key = 0; key < count; key += kLanes)
          store(weights[r] + key, load(weights[r] + key) * load(value_scales + key));
    }
    i64 d = 0;
    for (; d + kVectorsAtOnce * kLanes <= cache.dim; d += kVectorsAtOnce * kLanes)
      mix<Rows, kRows, kVectorsAtOnce>(values, count, weights, d, out);
    for (; d < cache.dim; d += kLanes) mix<Rows, kRows, 1>(values, count, weights, d, out);
  }

  // The scales of up to sixteen rows of bytes.
  LB_INLINE F row_scales(RowRing rows, i64 count) const {
    std::uint16_t halves[kLanes] = {};
    for (i64 i = 0; i < count; ++i) std::memcpy(halves + i, rows.at(i) + a_.cache.dim, sizeof *halves);
    return load_bf16(halves);
  }

  // Scores of up to sixteen keys. Their lane sums fold pairwise into one vector, a key in each lane.
  template <class Rows, int kRows>
  LB_INLINE void score(const float* queries, RowRing keys, i64 count, Weights* scores, i64 at) const {
    const CacheView& cache = a_.cache;
    const i64 dim = cache.dim, query_dim = cache.query_dim;
    auto products = [&](i64 from, i64 to, auto read, F* out) LB_LAMBDA {
      F folded[kRows][kLanes / kKeysAtOnce];
      for (int step = 0; step < kLanes / kKeysAtOnce; ++step) {
        F sums[kRows][kKeysAtOnce];
        const u8* rows[kKeysAtOnce];
        unroll<kKeysAtOnce>([&](auto k) LB_LAMBDA {
          rows[k] = keys.at(lesser(step * kKeysAtOnce + k, count - 1));
          unroll<kRows>([&](auto r) LB_LAMBDA { sums[r][k] = zeros(); });
        });
        for (i64 d = from; d < to; d += kLanes) {
          unroll<kKeysAtOnce>([&](auto k) LB_LAMBDA {
            const F key = read(rows[k], d);
            unroll<kRows>([&](auto r) LB_LAMBDA {
              sums[r][k] = fma(key, load(queries + r * query_dim + d), sums[r][k]);
            });
          });
        }
        unroll<kRows>([&](auto r) LB_LAMBDA { folded[r][step] = fold<kKeysAtOnce>(sums[r]); });
      }
      unroll<kRows>([&](auto r) LB_LAMBDA { out[r] = fold<kLanes / kKeysAtOnce>(folded[r]); });
    };
    F main[kRows], outliers[kRows];
    const F scales = Rows::kRowScale ? row_scales(keys, count) : splat(1);
    products(0, dim, [&](const u8* row, i64 d) LB_LAMBDA { return Rows::read(row, d, dim); }, main);
    for (int r = 0; r < kRows; ++r) store(scores[r] + at, main[r] * scales);
    if (!cache.outlier_count) return;
    products(
        dim, query_dim, [&](const u8* row, i64 d) LB_LAMBDA { return cache.read_outliers(row, d); },
        outliers);
    for (int r = 0; r < kRows; ++r) store(scores[r] + at, load(scores[r] + at) + outliers[r]);
  }

  template <int kCount>
  static LB_INLINE F fold(const F* vectors) {
    if constexpr (kCount == 1) {
      return vectors[0];
    } else {
      return pair_sums(fold<kCount / 2>(vectors), fold<kCount / 2>(vectors + kCount / 2));
    }
  }

  // Scores to unnormalised softmax weights, in place.
  void soften(i64 kv_head, i64 row, i64 first, i64 count, float* scores, float* top_and_total) const {
    const i64 begin = a_.first_key(row) - first, end = a_.end_key(row) - first, hiding_end = a_.hiding_end();
    const Array mask = a_.mask.entries.data ? a_.mask_row(kv_head, row) : Array{};
    F tops = splat(kNoScore), total = zeros();
    for (i64 key = 0; key < count; key += kLanes) {
      F value = a_.capped(load(scores + key));
      if (mask.data) value = masked(value, a_.mask_at(mask, first + key));
      if (first + key < hiding_end) value = masked(value, a_.padding_at(first + key));
      if (key + kLanes > end) value = first_lanes(value, end - key, splat(-kInfinity));
      if (key < begin) value = first_lanes(splat(-kInfinity), begin - key, value);
      store(scores + key, value);
      tops = max(value, tops);
    }
    const float top = max_of(tops);
    for (i64 key = 0; key < count; key += kLanes) {
      const F weight = exp(load(scores + key) + -top);
      store(scores + key, weight);
      total = total + weight;
    }
    top_and_total[0] = top;
    top_and_total[1] = sum_of(total);
  }

  template <class Rows, int kRows, int kVectors>
  LB_INLINE void mix(RowRing rows, i64 count, const Weights* weights, i64 d, float* const* out) const {
    const i64 dim = a_.cache.dim;
    F sums[kRows][kVectors];
    unroll<kRows * kVectors>([&](auto i) LB_LAMBDA { sums[i / kVectors][i % kVectors] = zeros(); });
    const u8* values = rows.first;
    for (i64 key = 0; key < count; ++key, values += rows.stride) {
      if (key == rows.wrap) values = rows.at(key);
      unroll<kVectors>([&](auto v) LB_LAMBDA {
        const F value = Rows::read(values, d + v * kLanes, dim);
        unroll<kRows>([&](auto r) LB_LAMBDA { sums[r][v] = fma(value, splat(weights[r][key]), sums[r][v]); });
      });
    }
    unroll<kRows * kVectors>([&](auto i) LB_LAMBDA {
      store(out[i / kVectors] + d + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    });
  }

  const AttentionView& a_;
  i64 splits_, stride_;
  float* partials_;
};

}  // namespace
}  // namespace lb
