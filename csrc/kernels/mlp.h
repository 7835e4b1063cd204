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
    multiplier_ = Multiplier(arena, frame.chunk, greater(op.up.cols, width_));
    if (!Input::takes_blocks(op.down))
      unrounded_ = arena.take<float>(frame.chunk * strips_in(width_) * kStrip);
    if (op.output_gate) gains_ = arena.take<float>(frame.chunk);
  }

  static Upcoming first_reads(const Team& team, const Mlp& op) {
    const Upcoming adapter = first_adapter_reads(team, 1 + (op.gate_kind == kOwnGate),
                                                 [&](i64 i) -> const Linear& { return i ? op.gate : op.up; });
    if (adapter.streams) return adapter;
    const i64 part = Expansion::strips_per_stream(op, 1), task = team.first_task(Expansion::tasks(op, 1));
    return task < part ? PanelStreams{2 * task, 2 * part}.upcoming(op.up) : Upcoming{};
  }

  i64 units() const { return frame_.chunks(); }
  double multiplies() const { return 3. * double(frame_.tokens) * double(width_) * double(op_.up.cols); }

  void run(Team& team, i64 unit) const {
    const i64 first = unit * frame_.chunk, count = lesser(frame_.chunk, frame_.tokens - first);
    const i64 tasks = Expansion::tasks(op_, count), stride = step_.layer_input_width;
    Expansion expansion{op_, up_, down_, multiplier_, count, unrounded_, {}, stride};
    if (op_.takes_layer_input)
      expansion.layer_inputs = advance(step_.layer_inputs, first * stride + op_.layer_input_column);
    if (count == 1) team.upcoming = lb::first_reads(team, &op_.down, 1);
    auto put_normed = [&](i64 t) { up_.put(t, frame_.normed(first + t)); };
    for_each_task(team, up_, count, put_normed, tasks + bool(gains_),
                  [&](i64 task) { task < tasks ? expansion.run(task) : open_output_gate(count); });
    if (unrounded_)
      team.each(count, [&](i64 t) { down_.put(t, floats(unrounded_ + t * strips_in(width_) * kStrip)); });
    frame_.project_and_add(team, multiplier_, down_, first, count, Filled(), gains_);
  }

 private:
  void open_output_gate(i64 tokens) const {
    const float* logits = multiplier_.strip(up_, up_.count() - 1, 0, tokens);
    for (i64 t = 0; t < tokens; ++t) gains_[t] = 1 / (1 + std::exp(-logits[t * kStrip]));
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
