// A gated delta net. A task is a key head, with the value heads that share it.
//
// The columns of a head's matrix do not depend on each other. So a few of them at a time go through all the
// tokens of a chunk while they are in the first-level cache, in one pass for each token.
#pragma once

#include "recurrent.h"

namespace lb {
namespace {

class DeltaNetMixer {
 public:
  using Op = DeltaNet;
  static const Linear* inputs(const Op& op) { return op.inputs; }
  static i64 input_count(const Op& op) { return op.input_count; }

  DeltaNetMixer(const Op& op, Arena& arena, i64 tokens)
      : op_(op),
        group_(op.value_heads / op.key_heads),
        key_stride_(round_up(op.key_dim, kLanes)),
        value_stride_(round_up(op.value_dim, kLanes)),
        queries_(arena.take_own<float>(tokens * key_stride_)),
        keys_(arena.take_own<float>(tokens * key_stride_)),
        values_(arena.take_own<float>(tokens * value_stride_)),
        rates_(arena.take_own<Rates>(tokens)),
        columns_(arena.take_own<float>(op.key_dim * kMostVectors * kLanes)) {}

  i64 tasks() const { return op_.key_heads; }

  void run(i64 key_head, const Piece& piece, const float* projected, i64 stride, float* mixed) const {
    const i64 key_dim = op_.key_dim, value_dim = op_.value_dim, key_width = op_.key_heads * key_dim;
    auto activate_conv = [&](i64 channel, i64 column, i64 count, float* out) {
      convolve(
          op_.conv, conv_channels(op_), channel, count, piece,
          [&](i64 t, i64 i) LB_LAMBDA { return load(floats(projected + t * stride + column), i, count); },
          [&](i64 t, i64 i, F x)
              LB_LAMBDA { store(out + t * round_up(count, kLanes) + i, activate(kSilu, x)); });
    };
    const Columns shared = columns_of(key_head, 0);
    activate_conv(key_head * key_dim, shared.q, key_dim, queries_);
    activate_conv(key_width + key_head * key_dim, shared.k, key_dim, keys_);
    for (i64 t = 0; t < piece.tokens; ++t) {
      set_length(queries_ + t * key_stride_, 1 / std::sqrt(float(key_dim)));
      set_length(keys_ + t * key_stride_, 1);
    }
    for (i64 member = 0, head = key_head * group_; member < group_; ++member, ++head) {
      const Columns own = columns_of(key_head, member);
      activate_conv(2 * key_width + head * value_dim, own.v, value_dim, values_);
      const float speed = std::exp(scalar(op_.a_log, head)), bias = scalar(op_.dt_bias, head);
      for (i64 t = 0; t < piece.tokens; ++t) {
        const float a = projected[t * stride + own.a] + bias, b = projected[t * stride + own.b];
        const float exponent = -speed * (a > 20 ? a : std::log1p(std::exp(a)));
        // A smaller decay would make subnormal numbers, which are slow.
        rates_[t] = {exponent < -40 ? 0 : std::exp(exponent), 1 / (1 + std::exp(-b))};
      }
      const i64 matrix = op_.conv.taps * conv_channels(op_) + head * key_dim * value_stride_;
      for (i64 column = 0; column < value_stride_; column += kMostVectors * kLanes)
        with_count<kMostVectors>((value_stride_ - column) / kLanes,
                                 [&](auto count) { recur<decltype(count)::value>(piece, matrix, column); });
      for (i64 t = 0; t < piece.tokens; ++t) {
        float* row = values_ + t * value_stride_;
        normalize(row, value_dim, op_.norm);
        for (i64 i = 0; i < value_dim; i += kLanes)
          store(floats(mixed + t * op_.out.cols + head * value_dim), i, value_dim,
                load(row + i) * activate(kSilu, load(floats(projected + t * stride + own.z), i, value_dim)));
      }
    }
  }

 private:
  static constexpr int kMostVectors = kManyRegisters ? 4 : 1;

  struct Rates {
    float decay, beta;
  };

  // Where a value head's inputs lie in a row of the projections.
  struct Columns {
    i64 q, k, v, z, b, a;
  };

  Columns columns_of(i64 key_head, i64 member) const {
    const i64 key_dim = op_.key_dim, value_dim = op_.value_dim, head = key_head * group_ + member;
    const i64 keys = op_.key_heads * key_dim, values = op_.value_heads * value_dim,
              gates = 2 * (keys + values);
    if (op_.grouped) {
      const i64 q = key_head * 2 * (key_dim + group_ * value_dim), v = q + 2 * key_dim + member * value_dim;
      const i64 b = gates + key_head * 2 * group_ + member;
      return {q, q + key_dim, v, v + group_ * value_dim, b, b + group_};
    }
    const i64 q = key_head * key_dim, v = 2 * keys + head * value_dim;
    return {q, q + keys, v, v + values, gates + head, gates + op_.value_heads + head};
  }

  // The lanes past the end of the head are zeros.
  void set_length(float* head, float length) const {
    F squares = zeros();
    for (i64 i = 0; i < key_stride_; i += kLanes) squares = fma(load(head + i), load(head + i), squares);
    const float gain = length / std::sqrt(sum_of(squares) + 1e-6f);
    for (i64 i = 0; i < key_stride_; i += kLanes) store(head + i, load(head + i) * gain);
  }

  // Takes kVectors of a matrix's columns through the piece. The outputs replace the values.
  template <int kVectors>
  LB_NOINLINE void recur(const Piece& piece, i64 matrix, i64 column) const {
    constexpr i64 kWidth = kVectors * kLanes;
    const i64 rows = op_.key_dim;
    const float* from = piece.before();
    const i64 first_stride = from ? value_stride_ : kWidth;
    if (!from) std::fill_n(columns_, rows * kWidth, 0.f);
    from = from ? from + matrix + column : columns_;
    F recalled[kVectors], deltas[kVectors], outputs[kVectors];
    unroll<kVectors>([&](auto v) LB_LAMBDA { recalled[v] = zeros(); });
    for (i64 d = 0; d < rows; ++d) {
      unroll<kVectors>([&](auto v) LB_LAMBDA {
        prefetch(from, ((d + 16) * first_stride + v * kLanes) * i64(sizeof(float)));
        recalled[v] = fma(load(from + d * first_stride + v * kLanes), splat(keys_[d]), recalled[v]);
      });
    }
    for (i64 t = 0, from_stride = first_stride; t < piece.tokens; ++t) {
      const float *query = queries_ + t * key_stride_, *key = keys_ + t * key_stride_;
      const float* next_key = t + 1 < piece.tokens ? key + key_stride_ : key;
      float *value = values_ + t * value_stride_ + column, *to = piece.after(t);
      const i64 to_stride = to ? value_stride_ : kWidth;
      to = to ? to + matrix + column : columns_;
      const F decay = splat(rates_[t].decay);
      unroll<kVectors>([&](auto v) LB_LAMBDA {
        deltas[v] = (load(value + v * kLanes) - recalled[v] * decay) * rates_[t].beta;
        recalled[v] = outputs[v] = zeros();
      });
      for (i64 d = 0; d < rows; ++d) {
        const F k = splat(key[d]), q = splat(query[d]), next = splat(next_key[d]);
        unroll<kVectors>([&](auto v) LB_LAMBDA {
          const F entry = fma(k, deltas[v], load(from + d * from_stride + v * kLanes) * decay);
          store(to + d * to_stride + v * kLanes, entry);
          outputs[v] = fma(entry, q, outputs[v]);
          recalled[v] = fma(entry, next, recalled[v]);
        });
      }
      unroll<kVectors>([&](auto v) LB_LAMBDA { store(value + v * kLanes, outputs[v]); });
      from = to;
      from_stride = to_stride;
    }
  }

  const Op& op_;
  i64 group_, key_stride_, value_stride_;
  float *queries_, *keys_, *values_;
  Rates* rates_;
  float* columns_;
};

}  // namespace
}  // namespace lb
