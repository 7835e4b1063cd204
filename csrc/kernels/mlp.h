// An MLP sublayer, a chunk of tokens at a time. The gate, the activation and the rounding for the last
// projection all happen on a strip while it is in cache.
#pragma once

#include "sublayer.h"

namespace lb {
namespace {

class MlpSublayer {
 public:
  MlpSublayer(const Mlp& op, SublayerFrame frame, Arena& arena)
      : op_(op), frame_(frame), up_(&op.up, 1), down_(&op.down, 1), width_(op.down.cols) {
    if (op.gate_kind == kOwnGate) up_.add(op.gate);
    frame_.allocate(arena);
    up_.allocate(arena, frame.chunk);
    down_.allocate(arena, frame.chunk, /*shared=*/true);
    multiplier_ = Multiplier(arena, frame.chunk, greater(op.up.cols, width_));
    unrounded_ = arena.take<float>(per_token() ? frame.chunk * strips_in(width_) * kStrip : 0);
  }

  static Upcoming first_reads(const Team& team, const Mlp& op) {
    const i64 part = strips_per_stream(op),
              task = team.first_task(strips_in(op.down.cols) - (kStreams - 1) * part);
    return task < part ? PanelStreams{2 * task, 2 * part}.upcoming(op.up) : Upcoming{};
  }

  i64 units() const { return frame_.chunks(); }
  double multiplies() const { return 3. * double(frame_.tokens) * double(width_) * double(op_.up.cols); }

  void run(Team& team, i64 unit) const {
    const i64 first = unit * frame_.chunk, count = lesser(frame_.chunk, frame_.tokens - first);
    const i64 strips = strips_in(width_), part = count == 1 ? strips_per_stream(op_) : 0;
    if (count == 1) team.upcoming = lb::first_reads(team, &op_.down, 1);
    auto put_normed = [&](i64 t) { up_.put(t, frame_.normed(first + t)); };
    for_each_task(team, up_, count, put_normed, strips - (kStreams - 1) * part, [&](i64 task) {
      task < part ? expand_one_token(task, part) : expand(task + (kStreams - 1) * part, count);
    });
    if (per_token()) team.each(count, [&](i64 t) { down_.put(t, floats(unrounded_ + t * strips * kStrip)); });
    frame_.project_and_add(team, multiplier_, down_, first, count, Filled());
  }

 private:
  bool per_token() const { return down_.input(0).kind() == Input::kPerToken; }

  // One token reads the strips as equal streams, if they are whole panels of packed matrices.
  static i64 strips_per_stream(const Mlp& op) {
    const bool is_dense = op.up.format == kDense || (op.gate_kind == kOwnGate && op.gate.format == kDense);
    return is_dense || (op.gate_kind == kPackedGate && op.down.cols % kLanes)
               ? 0
               : op.down.cols / kStrip / kStreams;
  }

  // Does for one token what `expand` does, on one strip of each stream.
  void expand_one_token(i64 strip, i64 part) const {
    float outputs[2][kStreams][kStrip];
    for (int matrix = 0; matrix < (op_.gate_kind == kNoGate ? 1 : 2); ++matrix) {
      const int reader = op_.gate_kind == kOwnGate ? matrix : 0;
      const i64 first_panel = 2 * strip + (op_.gate_kind == kPackedGate ? matrix * width_ / kLanes : 0);
      for (int half = 0; half < 2; ++half) {
        float sums[kStreams * kLanes];
        multiply_one_token(up_.linear(reader), {first_panel + half, 2 * part}, up_.input(reader), sums);
        for (int s = 0; s < kStreams; ++s) store(outputs[matrix][s] + half * kLanes, load(sums + s * kLanes));
      }
    }
    const int activated = op_.gate_kind == kOwnGate;
    for (int s = 0; s < kStreams; ++s)
      finish(strip + s * part, 1, outputs[activated][s],
             op_.gate_kind == kNoGate ? nullptr : outputs[!activated][s]);
  }

  void expand(i64 strip, i64 tokens) const {
    const i64 first = strip * kStrip;
    const float* activated = multiplier_.strip(up_, op_.gate_kind == kOwnGate, first, tokens);
    const float* factor = op_.gate_kind == kOwnGate      ? multiplier_.strip(up_, 0, first, tokens, 1)
                          : op_.gate_kind == kPackedGate ? unaligned_strip(width_ + first, tokens)
                                                         : nullptr;
    finish(strip, tokens, activated, factor);
  }

  // Activates a strip, multiplies it by `factor` if there is a gate, and rounds it.
  void finish(i64 strip, i64 tokens, const float* activated, const float* factor) const {
    const i64 first = strip * kStrip;
    const Activation activation = op_.activation;
    const Input& input = down_.input(0);
    for (i64 t = 0; t < tokens; ++t) {
      auto half = [&](i64 at) LB_LAMBDA {
        F value = activate(activation, load(activated + t * kStrip + at));
        if (factor) value = value * load(factor + t * kStrip + at);
        return first + kStrip <= width_ ? value : first_lanes(value, width_ - first - at, zeros());
      };
      const F low = half(0), high = half(kLanes);
      if (per_token()) {
        float* at = unrounded_ + (t * strips_in(width_) + strip) * kStrip;
        store(at, low);
        store(at + kLanes, high);
      } else {
        input.put_block(t, strip, low, high);
      }
    }
  }

  // The second half of a packed gate and up projection may start inside a panel.
  const float* unaligned_strip(i64 first, i64 tokens) const {
    const i64 skip = first % kLanes, next = first - skip + kStrip;
    float* sums = multiplier_.strip(up_, 0, first - skip, tokens, 1);
    if (!skip) return sums;
    const float* rest = next < op_.up.rows ? multiplier_.strip(up_, 0, next, tokens, 2) : sums;
    for (i64 at = 0; at < tokens * kStrip; at += kStrip) {
      std::memmove(sums + at, sums + at + skip, (kStrip - skip) * sizeof(float));
      std::memcpy(sums + at + kStrip - skip, rest + at, skip * sizeof(float));
    }
    return sums;
  }

  const Mlp& op_;
  SublayerFrame frame_;
  Readers up_, down_;
  Multiplier multiplier_;
  i64 width_;
  float* unrounded_;
};

}  // namespace
}  // namespace lb
