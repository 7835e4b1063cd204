// Attention for a few tokens, straight from the cache's bytes, with a head's channels across the lanes.
//
// Keys are cut into splits at fixed places, which threads take separately. A token's result is therefore
// the same bits whether it is decoded alone or verified among other draft tokens.
#pragma once

#include "attention_view.h"
#include "shares.h"

namespace lb {
namespace {

constexpr i64 kFewTokens = 16;

// How many of a KV head's splits are done.
using Arrivals = std::atomic<std::int32_t>;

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

  i64 query_floats() const { return a_.rows * a_.cache.query_dim; }
  i64 kv_head_of(i64 task) const { return task / splits_; }

  // The new tokens whose keys lie in the task's split.
  TokenRange new_tokens(i64 task) const {
    const i64 first = greater(0, task % splits_ * kSplit - a_.past);
    return {first, lesser(a_.keys, (task % splits_ + 1) * kSplit) - a_.past - first};
  }

  // A task fetches the later rows as it goes.
  LB_INLINE void prefetch_first_rows(i64 task) const {
    const i64 first = task % splits_ * kSplit, count = lesser(kKeysAhead, a_.keys - first);
    const RowRing keys = first_keys(task);
    for (i64 at = 0; at < count * keys.stride; at += 64) prefetch(keys.first, at);
  }

  // `queries` are those of the task's KV head. Whichever of a head's tasks ends last joins their splits.
  void run(i64 task, const float* queries, Arrivals* arrivals) const {
    const i64 kv_head = task / splits_;
    with_rows(a_.cache.format, [&](auto format) {
      for (i64 row = 0; row < a_.rows; row += kMostRows) {
        with_count<kMostRows>(a_.rows - row, [&](auto count) {
          attend<decltype(format), decltype(count)::value>(task, row, queries + row * a_.cache.query_dim);
        });
      }
    });
    if (splits_ > 1) {
      if (arrivals[kv_head].fetch_add(1, std::memory_order_acq_rel) + 1 < splits_) return;
      arrivals[kv_head].store(0, std::memory_order_relaxed);
    }
    join_splits(kv_head);
  }

 private:
  static constexpr i64 kSplit = 256, kKeysAhead = 4 * kLanes;
  static constexpr int kMostRows = kManyRegisters ? 4 : 3, kKeysAtOnce = kManyRegisters ? 4 : 2;
  static constexpr int kVectorsAtOnce = kManyRegisters ? 4 : 2;
  using Weights = float[kSplit];

  struct NextRows {
    const u8 *keys, *values;  // The values only of a text so short that scoring it would not hide their wait.
  };

  // [weighted sums of values][largest score][sum of weights]
  float* partial(i64 kv_head, i64 split, i64 row) const {
    return partials_ + ((kv_head * a_.rows + row) * splits_ + split) * stride_;
  }

  RowRing first_keys(i64 task) const {
    return a_.cache.key_rows(task / splits_).from(task % splits_ * kSplit);
  }

  void join_splits(i64 kv_head) const {
    const i64 dim = a_.cache.dim;
    a_.each_row(kv_head, 0, a_.rows, [&](i64 row, i64 token, i64 head) {
      float top = kNoScore, total = 0, sums[kMaxHeadDim];
      for (i64 s = 0; s < splits_; ++s) top = std::max(top, partial(kv_head, s, row)[dim]);
      for (i64 d = 0; d < dim; d += kLanes) store(sums + d, zeros());
      for (i64 s = 0; s < splits_; ++s) {
        const float* part = partial(kv_head, s, row);
        const float weight = part[dim] == top ? 1 : std::exp(part[dim] - top);
        total += weight * part[dim + 1];
        for (i64 d = 0; d < dim; d += kLanes)
          store(sums + d, fma(load(part + d), splat(weight), load(sums + d)));
      }
      a_.finish(sums, top, total, token, head);
    });
  }

  // Memory streams all the while: the values are fetched as the keys are scored, and the next task's keys as
  // the values are mixed.
  template <class Rows, int kRows>
  LB_NOINLINE void attend(i64 task, i64 first_row, const float* queries) const {
    const CacheView& cache = a_.cache;
    const i64 kv_head = task / splits_, split = task % splits_;
    const i64 first = split * kSplit, count = lesser(kSplit, a_.keys - first);
    const RowRing keys = first_keys(task), values = cache.value_rows(kv_head).from(first);
    const i64 next = lesser(task + 1, tasks() - 1);
    const NextRows next_rows{first_keys(next).first,
                             a_.keys <= kKeysAhead ? cache.value_rows(next).first : nullptr};
    alignas(64) Weights weights[kRows], value_scales;
    for (i64 key = 0; key < count; key += kLanes) {
      const u8* rows[kLanes];
      keys.from(key).list(lesser(kLanes, count - key), rows);
      auto fetch = [&](int part, int parts) LB_LAMBDA {
        const i64 from = key + part * kLanes / parts, bytes = kLanes / parts * cache.key_bytes;
        for (i64 line = 0; from + kKeysAhead < count && line < bytes; line += 64)
          prefetch(keys.first, (from + kKeysAhead) * cache.key_bytes + line);
        for (i64 line = 0; from < count && line < bytes; line += 64)
          prefetch(values.first, from * cache.value_bytes + line);
      };
      score<Rows, kRows>(queries, rows, weights, key, fetch);
    }
    for (i64 key = 0; Rows::kRowScale && key < count; key += kLanes) {
      const u8* rows[kLanes];
      values.from(key).list(lesser(kLanes, count - key), rows);
      store(value_scales + key, row_scales(rows));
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
      mix<Rows, kRows, kVectorsAtOnce>(values, count, weights, d, out, next_rows);
    for (; d < cache.dim; d += kLanes) mix<Rows, kRows, 1>(values, count, weights, d, out, next_rows);
  }

  // The scales of sixteen rows of bytes.
  LB_INLINE F row_scales(const u8* const* rows) const {
    std::uint16_t halves[kLanes];
    unroll<kLanes>([&](auto i)
                       LB_LAMBDA { std::memcpy(halves + i, rows[i] + a_.cache.dim, sizeof *halves); });
    return load_bf16(halves);
  }

  // Scores of sixteen keys. Their lane sums fold into one vector, a key in each lane.
  template <class Rows, int kRows, class Fetch>
  LB_INLINE void score(const float* queries, const u8* const* keys, Weights* scores, i64 at,
                       Fetch fetch_part) const {
    constexpr int kSteps = kLanes / kKeysAtOnce;
    const CacheView& cache = a_.cache;
    const i64 dim = cache.dim, query_dim = cache.query_dim;
    auto products = [&](i64 from, i64 to, auto read, auto fetch, F* out) LB_LAMBDA {
      F folded[kRows][kSteps];
      for (int step = 0; step < kSteps; ++step) {
        F sums[kRows][kKeysAtOnce];
        fetch(step, kSteps);
        unroll<kRows * kKeysAtOnce>([&](auto i)
                                        LB_LAMBDA { sums[i / kKeysAtOnce][i % kKeysAtOnce] = zeros(); });
        for (i64 d = from; d < to; d += kLanes) {
          unroll<kKeysAtOnce>([&](auto k) LB_LAMBDA {
            const F key = read(keys[k * kSteps + step], d);
            unroll<kRows>([&](auto r) LB_LAMBDA {
              sums[r][k] = fma(key, load(queries + r * query_dim + d), sums[r][k]);
            });
          });
        }
        unroll<kRows>([&](auto r) LB_LAMBDA { folded[r][step] = fold_sums<kKeysAtOnce, kSteps>(sums[r]); });
      }
      unroll<kRows>([&](auto r) LB_LAMBDA { out[r] = fold_sums<kSteps, 1>(folded[r]); });
    };
    F main[kRows], outliers[kRows];
    const F scales = Rows::kRowScale ? row_scales(keys) : splat(1);
    products(
        0, dim, [&](const u8* row, i64 d) LB_LAMBDA { return Rows::read(row, d, dim); }, fetch_part, main);
    for (int r = 0; r < kRows; ++r) store(scores[r] + at, main[r] * scales);
    if (!cache.outlier_count) return;
    products(
        dim, query_dim, [&](const u8* row, i64 d) LB_LAMBDA { return cache.read_outliers(row, d); },
        Nothing(), outliers);
    for (int r = 0; r < kRows; ++r) store(scores[r] + at, load(scores[r] + at) + outliers[r]);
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
      const F weight = exp_of_negative(load(scores + key) + -top);
      store(scores + key, weight);
      total = total + weight;
    }
    top_and_total[0] = top;
    top_and_total[1] = sum_of(total);
  }

  template <class Rows, int kRows, int kVectors>
  LB_INLINE void mix(RowRing rows, i64 count, const Weights* weights, i64 d, float* const* out,
                     NextRows next) const {
    const i64 dim = a_.cache.dim, key_bytes = a_.cache.key_bytes;
    F sums[kRows][kVectors];
    unroll<kRows * kVectors>([&](auto i) LB_LAMBDA { sums[i / kVectors][i % kVectors] = zeros(); });
    const u8* values = rows.first;
    for (i64 key = 0; key < count; ++key, values += rows.stride) {
      if (key == rows.wrap) values = rows.at(key);
      unroll<greater(1, Rows::bytes(kVectors * kLanes) / 64)>([&](auto line) LB_LAMBDA {
        prefetch_far(next.keys, key * key_bytes + Rows::bytes(d) + 64 * line);
        if (next.values) prefetch_far(next.values, key * rows.stride + Rows::bytes(d) + 64 * line);
      });
      unroll<kVectors>([&](auto v) LB_LAMBDA {
        if constexpr (!kManyRegisters)
          LB_COMPILER_FENCE();  // Keeping the weights in registers would spill a sum.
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
