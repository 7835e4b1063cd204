// What every kind of sublayer does around its op: the norm before it, and the sum after it.
#pragma once

#include <algorithm>

#include "linear.h"

namespace lb {
namespace {

// Where a sublayer finds and leaves its rows. `target` may be the same memory as either of the others.
struct HiddenRows {
  Array op_input, residual, target;
  float* joined;    // The output of a sublayer that joins the next one.
  bool is_joined;   // The sublayer before this one has left its output there.
  float* partials;  // Where a shard leaves its op's output, to be summed over ranks.
};

// Before a part's unit of that number, the step pauses to have its first `count` partials summed over ranks.
struct RankSum {
  i64 unit = -1, count = 0;
};

// Where a sequence starts among the tokens, the tasks and the scratch floats of a step.
struct SequenceStart {
  i64 token, source, task, scratch;
};

// The sequence that holds the step's token, source token or task of that number.
inline i64 find_sequence(const SequenceStart* starts, i64 count, i64 SequenceStart::* field, i64 number) {
  auto is_before = [&](i64 wanted, const SequenceStart& start) { return wanted < start.*field; };
  return std::upper_bound(starts, starts + count, number, is_before) - 1 - starts;
}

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
        gate_(sublayer.scale_is_gate ? std::tanh(scalar(sublayer.scale, 0)) : 1) {
    gate_ *= float(sublayer.multiplier);
  }

  void allocate(Arena& arena) {
    row_ = arena.take_own<float>(stride_);
    updates_ = arena.take<float>(needs_whole_rows() && !sublayer_.is_shard ? chunk * stride_ : 0);
  }

  i64 chunks() const { return ceil_div(tokens, chunk); }

  // The op's input for one token, in memory of this thread's own.
  Array normed(i64 token) const { return normed(token, sublayer_.pre_norm); }
  Array normed(i64 token, const Norm& norm) const {
    const Array from = advance(rows_.op_input, token * width_);
    read_row(row_, from, width_);
    if (token + 1 < tokens) fetch_row(advance(from, width_), width_);
    normalize(row_, width_, norm);
    return floats(row_);
  }

  // Runs the op's last projection on `count` tokens from `first` on, and adds its output to the residual.
  // `gains`, if given, has a factor for each of those tokens' outputs.
  template <class Fill>
  void project_and_add(Team& team, const Multiplier& multiplier, const Readers& readers, i64 first, i64 count,
                       Fill fill, const float* gains = nullptr) const {
    team.upcoming = next_reads;
    const bool is_shard = sublayer_.is_shard, later = is_shard || needs_whole_rows();
    const i64 width = width_, stride = later && !is_shard ? stride_ : width;
    const Array residual = later ? Array{} : advance(rows_.residual, first * width),
                target = later ? floats(is_shard ? rows_.partials + first * width : updates_)
                               : advance(rows_.target, first * width);
    const Array scale = channel_scale();
    const float gate = gate_;
    auto emit = [=](i64 t, i64 column, i64 end, F update) LB_LAMBDA {
      if (gains) update = update * gains[t];
      if (!later) update = sum(advance(residual, t * width), scale, column, width, update, gate);
      store(advance(target, t * stride), column, end, update);
    };
    auto fetch = [=](i64 t, i64 column) LB_LAMBDA {
      if (!later) fetch_strip<false>(residual, t * width + column);
      fetch_strip(target, t * stride + column);
    };
    const bool adds_rows = later && !is_shard;
    multiplier.project(team, readers, count, fill, emit, fetch,
                       Finishing{adds_rows && count == 1, [&] { add_row(first, updates_); }});
    if (adds_rows && count > 1) team.each(count, [&](i64 t) { add_row(first + t, updates_ + t * stride_); });
  }

  // Takes the op's whole output for one token, in a scratch row that it overwrites.
  void add_row(i64 token, float* row) const {
    sublayer_.is_shard ? write_row(floats(rows_.partials + token * width_), row, width_)
                       : finish_row(token, row);
  }

  // Goes on with a shard's output for one token, once that is summed over ranks.
  void add_summed_row(i64 token) const {
    read_row(row_, floats(rows_.partials + token * width_), width_);
    finish_row(token, row_);
  }

 private:
  void finish_row(i64 token, float* row) const {
    normalize(row, width_, sublayer_.post_norm);
    const Array joined = floats(rows_.joined + token * width_);
    for (i64 i = 0; rows_.is_joined && i < width_; i += kLanes)
      store(row + i, load(row + i) + load(joined, i, width_));
    normalize(row, width_, sublayer_.joint_norm);
    if (sublayer_.joins_next) return write_row(joined, row, width_);
    const float gain = row_scale_.data ? scalar(row_scale_, token) * gate_ : gate_;
    for (i64 i = 0; i < width_; i += kLanes)
      store(row + i, sum(advance(rows_.residual, token * width_), channel_scale(), i, width_,
                         load(floats(row), i, width_), gain));
    normalize(row, width_, sublayer_.sum_norm);
    write_row(advance(rows_.target, token * width_), row, width_,
              sublayer_.sum_scale.data ? scalar(sublayer_.sum_scale, 0) : 1);
  }

  bool needs_whole_rows() const {
    const Sublayer& own = sublayer_;
    return own.post_norm.kind || own.sum_norm.kind || own.joint_norm.kind || own.sum_scale.data ||
           own.joins_next || rows_.is_joined || row_scale_.data;
  }

  Array channel_scale() const { return sublayer_.scale_is_gate ? Array{} : sublayer_.scale; }

  static LB_INLINE F sum(Array residual, Array scale, i64 column, i64 width, F update, float gain) {
    return fma(update, scale.data ? load(scale, column, width) * gain : splat(gain),
               load(residual, column, width));
  }

  const Sublayer& sublayer_;
  HiddenRows rows_;
  Array row_scale_;
  i64 width_, stride_;
  float gate_;
  float *row_ = nullptr, *updates_ = nullptr;
};

// The part of a step that follows a shard. It waits for the sum over ranks, and adds that to the residual.
class SummedShard {
 public:
  SummedShard(SublayerFrame frame, Arena& arena, i64 width) : frame_(frame), width_(width) {
    frame_.allocate(arena);
  }

  i64 units() const { return 1; }
  double multiplies() const { return double(frame_.tokens * width_); }
  RankSum rank_sum() const { return {0, frame_.tokens * width_}; }

  void run(Team& team, i64) const {
    team.each(frame_.tokens, [&](i64 t) { frame_.add_summed_row(t); });
  }

 private:
  SublayerFrame frame_;
  i64 width_;
};

}  // namespace
}  // namespace lb
