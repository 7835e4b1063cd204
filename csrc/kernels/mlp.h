// An MLP sublayer, a chunk of tokens at a time.
#pragma once

#include "expansion.h"
#include "sublayer.h"

namespace lb {
namespace {

class MlpSublayer {
 public:
  MlpSublayer(const Mlp& op, SublayerFrame frame, Arena& arena, const Step& step)
      : op_(op), frame_(frame), step_(step), up_(&op.up, 1), down_(&op.down, 1), width_(op.down.cols) {
    if (op.gate_kind == kOwnGate) up_.add(op.gate);
    if (op.output_gate) up_.add(*op.output_gate);
    frame_.allocate(arena);
    up_.allocate(arena, frame.chunk);
    down_.allocate(arena, frame.chunk, /*shared=*/true);
    multiplier_ = Multiplier(arena, greater(op.up.cols, width_), Expansion::kSlots);
    if (!Input::takes_blocks(op.down))
      unrounded_ = arena.take<float>(frame.chunk * strips_in(width_) * kStrip);
    if (op.output_gate) gains_ = arena.take<float>(frame.chunk);
  }

  i64 units() const { return frame_.chunks(); }
  double multiplies() const { return 3. * double(frame_.tokens) * double(width_) * double(op_.up.cols); }

  void run(Team& team, i64 unit) const {
    const i64 first = unit * frame_.chunk, count = lesser(frame_.chunk, frame_.tokens - first);
    const StreamTasks streams = Expansion::stream_tasks(op_, team.shares());
    const StripTasks strips(strips_in(width_), count, up_.batch(), team.shares());
    const i64 tasks = count == 1 ? Expansion::one_token_tasks(op_, streams) : strips.count(),
              stride = step_.layer_input_width;
    Expansion expansion{op_, up_, down_, multiplier_, unrounded_, {}, stride};
    if (op_.takes_layer_input)
      expansion.layer_inputs = advance(step_.layer_inputs, first * stride + op_.layer_input_column);
    team.upcoming = lb::first_reads(team, &op_.down, 1, count);
    auto put_normed = [&](i64 t) { up_.put(t, frame_.normed(first + t)); };
    for_each_task(team, up_, count, put_normed, tasks + bool(gains_), [&](i64 task) {
      if (task == tasks) return open_output_gate(count);
      if (count == 1) return expansion.run_one_token(streams, task);
      expansion.run(strips.strip(task), strips.tokens(task),
                    team.is_last_task(task, tasks) ? &team.upcoming : nullptr);
    });
    if (unrounded_)
      team.each(count, [&](i64 t) { down_.put(t, floats(unrounded_ + t * strips_in(width_) * kStrip)); });
    frame_.project_and_add(team, multiplier_, down_, first, count, Nothing(), gains_);
  }

 private:
  void open_output_gate(i64 tokens) const {
    Strip strip = multiplier_.strip(up_, up_.count() - 1, 0, tokens);
    auto open = [&](i64 t, i64 row, F logits) LB_LAMBDA {
      if (row == 0) store(floats(gains_), t, t + 1, sigmoid(logits));
    };
    Multiplier::multiply(up_, up_.count() - 1, strip, {0, tokens}, open, Nothing());
  }

  const Mlp& op_;
  SublayerFrame frame_;
  const Step& step_;
  Readers up_, down_;
  Multiplier multiplier_;
  i64 width_;
  float *unrounded_ = nullptr, *gains_ = nullptr;
};

}  // namespace
}  // namespace lb
