// What every kind of sublayer does around its op: the norm before it, and the sum after it.
#pragma once

#include "linear.h"

namespace lb {
namespace {

// Where a sublayer finds and leaves its rows. `target` may be the same memory as either of the others.
struct HiddenRows {
  Array op_input, residual, target;
};

class SublayerFrame {
 public:
  const i64 tokens, chunk;
  Upcoming next_reads;  // The weights that this thread needs first after this sublayer.

  SublayerFrame(const Sublayer& sublayer, HiddenRows rows, i64 width, i64 tokens, Array row_scale = {})
      : tokens(tokens),
        chunk(chunk_size(tokens)),
        sublayer_(sublayer),
        rows_(rows),
        row_scale_(row_scale),
        width_(width),
        stride_(round_up(width, kLanes)),
        gate_(sublayer.scale_is_gate ? std::tanh(scalar(sublayer.scale, 0)) : 1) {}

  void allocate(Arena& arena) {
    row_ = arena.take_own<float>(stride_);
    updates_ = arena.take<float>(needs_whole_rows() ? chunk * stride_ : 0);
  }

  i64 chunks() const { return ceil_div(tokens, chunk); }

  // The op's input for one token, in memory of this thread's own.
  Array normed(i64 token) const {
    read_row(row_, advance(rows_.op_input, token * width_), width_);
    normalize(row_, width_, sublayer_.pre_norm);
    return floats(row_);
  }

  // Runs the op's last projection on `count` tokens from `first` on, and adds its output to the residual.
  template <class Fill>
  void project_and_add(Team& team, const Multiplier& multiplier, const Readers& readers, i64 first, i64 count,
                       Fill fill) const {
    team.upcoming = next_reads;
    const bool later = needs_whole_rows();
    const Array residual = advance(rows_.residual, first * width_),
                target = advance(rows_.target, first * width_);
    auto emit = [&](i64 t, i64 column, i64 end, F update) LB_LAMBDA {
      if (later) return store(floats(updates_ + t * stride_), column, end, update);
      store(advance(target, t * width_), column, end, sum(first + t, column, update, gate_));
    };
    multiplier.project(
        team, readers, count, fill, emit,
        later ? Destinations{{floats(updates_)}, stride_} : Destinations{{residual, target}, width_});
    if (!later) return;
    team.each(count, [&](i64 t) {
      add_row(first + t, updates_ + t * stride_, row_scale_.data ? scalar(row_scale_, first + t) : 1);
    });
  }

 private:
  bool needs_whole_rows() const {
    return sublayer_.post_norm.kind != kNoNorm || sublayer_.sum_norm.kind != kNoNorm || row_scale_.data;
  }

  LB_INLINE F sum(i64 token, i64 column, F update, float gain) const {
    const bool per_channel = sublayer_.scale.data && !sublayer_.scale_is_gate;
    const F scale = per_channel ? load(sublayer_.scale, column, width_) * gain : splat(gain);
    return fma(update, scale, load(advance(rows_.residual, token * width_), column, width_));
  }

  void add_row(i64 token, float* row, float gain) const {
    normalize(row, width_, sublayer_.post_norm);
    for (i64 i = 0; i < width_; i += kLanes)
      store(row + i, sum(token, i, load(floats(row), i, width_), gain * gate_));
    normalize(row, width_, sublayer_.sum_norm);
    for (i64 i = 0; i < width_; i += kLanes)
      store(advance(rows_.target, token * width_), i, width_, load(row + i));
  }

  const Sublayer& sublayer_;
  HiddenRows rows_;
  Array row_scale_;
  i64 width_, stride_;
  float gate_;
  float *row_ = nullptr, *updates_ = nullptr;
};

}  // namespace
}  // namespace lb
