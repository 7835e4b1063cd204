// LoRA's two small matmuls. Their weights are row-major floats, as the adapter's own parameters hold them.
#pragma once

#include "strip.h"

namespace lb {
namespace {

// One adapter's a(x) * scale, as [tokens][rank].
class LowRank {
 public:
  static constexpr int kRowsPerTask = 4;

  LowRank(const Adapter& adapter, float* values)
      : adapter_(adapter), rank_(adapter.a.rows), values_(values) {}

  LowRank from_token(i64 token) const { return {adapter_, values_ + token * rank_}; }

  i64 tasks() const { return ceil_div(rank_, kRowsPerTask); }

  void compute(i64 task, const Input& input, i64 tokens) const {
    constexpr int kMost = kManyRegisters ? 4 : 1;
    for (i64 token = 0; token < tokens; token += kMost)
      with_count<kMost>(tokens - token, [&](auto count) {
        compute_tile<decltype(count)::value>(task * kRowsPerTask, input, token);
      });
  }

  // Fetches what `add` reads for those outputs.
  LB_INLINE void fetch(i64 first_row, i64 rows) const {
    const Array weights = advance(adapter_.b.weight, first_row * rank_);
    for (i64 at = 0; at < rows * rank_ * size_of(weights.dtype); at += 64) prefetch_far(weights.data, at);
  }

  // Adds b(values) to sixteen outputs of each token, which lie kStrip apart.
  LB_NOINLINE void add(i64 first_row, i64 tokens, float* sums) const {
    const Linear& b = adapter_.b;
    const F bias = b.bias.data ? load(b.bias, first_row, b.rows) * float(adapter_.scale) : zeros();
    const bool are_plain_rows = b.weight.dtype == kF32 && first_row + kLanes <= b.rows;
    for (i64 first = 0; first < rank_; first += kLanes) {
      const i64 count = lesser(kLanes, rank_ - first);
      if (tokens == 1 && count == kLanes && are_plain_rows) {  // The columns then never leave the registers.
        const float* corner = static_cast<const float*>(b.weight.data) + first_row * rank_ + first;
        F sum = first ? zeros() : bias;
        transpose([&](int i) LB_LAMBDA { return load(corner + i * rank_); },
                  [&](int i, F column) LB_LAMBDA { sum = fma(column, splat(values_[first + i]), sum); });
        store(sums, load(sums) + sum);
        continue;
      }
      F columns[kLanes];
      transpose(
          [&](int i) LB_LAMBDA {
            return load(advance(b.weight, lesser(first_row + i, b.rows - 1) * rank_), first, rank_);
          },
          [&](int i, F column) LB_LAMBDA { columns[i] = column; });
      for (i64 t = 0; t < tokens; ++t) {
        const float* values = values_ + t * rank_ + first;
        F sum = first ? zeros() : bias;
        for (i64 i = 0; i < count; ++i) sum = fma(columns[i], splat(values[i]), sum);
        store(sums + t * kStrip, load(sums + t * kStrip) + sum);
      }
    }
  }

 private:
  template <int kTokens>
  LB_NOINLINE void compute_tile(i64 first_row, const Input& input, i64 token) const {
    const Linear& a = adapter_.a;
    const i64 cols = a.cols, row_bytes = cols * size_of(a.weight.dtype);
    F sums[kTokens][kRowsPerTask];
    Array rows[kRowsPerTask];
    unroll<kRowsPerTask>([&](auto r) LB_LAMBDA {
      rows[r] = advance(a.weight, lesser(first_row + r, rank_ - 1) * cols);
      unroll<kTokens>([&](auto t) LB_LAMBDA { sums[t][r] = zeros(); });
    });
    for (i64 k = 0; k < cols; k += kLanes) {
      unroll<kRowsPerTask>([&](auto r) LB_LAMBDA {
        prefetch_far(advance(rows[r], k).data, kRowsPerTask * row_bytes);
        const F weights = load(rows[r], k, cols);
        unroll<kTokens>(
            [&](auto t) LB_LAMBDA { sums[t][r] = fma(weights, load(input.row(token + t) + k), sums[t][r]); });
      });
    }
    unroll<kTokens * kRowsPerTask>([&](auto i) LB_LAMBDA {
      const i64 t = i / kRowsPerTask, r = i % kRowsPerTask;
      if (first_row + r < rank_)
        values_[(token + t) * rank_ + first_row + r] = sum_of(sums[t][r]) * float(adapter_.scale);
    });
  }

  const Adapter& adapter_;
  i64 rank_;
  float* values_;
};

// What this thread will read first of the adapters of linears(0) to linears(count - 1). It may be nothing.
template <class Linears>
Upcoming first_adapter_reads(const Team& team, i64 count, Linears linears) {
  constexpr i64 kRows = LowRank::kRowsPerTask, kMostBytes = 16 << 10;
  i64 tasks = 0;
  for (i64 i = 0; i < count; ++i)
    for (i64 n = 0; n < linears(i).adapter_count; ++n)
      tasks += ceil_div(linears(i).adapters[n].a.rows, kRows);
  for (i64 i = 0, task = tasks ? team.first_task(tasks) : 0; tasks && i < count; ++i) {
    for (i64 n = 0; n < linears(i).adapter_count; ++n) {
      const Linear& a = linears(i).adapters[n].a;
      if (task * kRows < a.rows) {
        const i64 rows = lesser(a.rows - task * kRows, ceil_div(tasks, team.shares()) * kRows);
        const i64 bytes = rows * a.cols * size_of(a.weight.dtype) / kRows;
        return {static_cast<const u8*>(advance(a.weight, task * kRows * a.cols).data), kRows, bytes,
                lesser(bytes, kMostBytes)};
      }
      task -= ceil_div(a.rows, kRows);
    }
  }
  return {};
}

}  // namespace
}  // namespace lb
