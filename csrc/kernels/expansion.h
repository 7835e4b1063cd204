// The first half of an MLP or an expert. The gate, the activation and the rounding for the last projection
// all happen on a strip while it is in cache.
#pragma once

#include "linear.h"

namespace lb {
namespace {

struct Expansion {
  const Mlp& op;
  const Readers &up, &down;  // An own gate is the second reader of `up`.
  const Multiplier& multiplier;
  float* unrounded =
      nullptr;              // If given, it takes the results as [tokens][whole strips], and `down` does not.
  Array layer_inputs = {};  // The first token's.
  i64 layer_input_stride = 0;

  static constexpr int kSlots = 3;  // The strips that it needs of its multiplier.

  // One token reads whole panels of packed matrices as streams. `copies` MLPs of this size share the stage.
  static StreamTasks stream_tasks(const Mlp& op, i64 threads, i64 copies = 1) {
    const i64 strips = op.down.cols / kStrip;
    const bool is_dense = op.up.format == kDense || (op.gate_kind == kOwnGate && op.gate.format == kDense);
    const bool is_unaligned = op.gate_kind == kPackedGate && op.down.cols % kLanes;
    return {is_dense || is_unaligned ? 0 : strips, StreamTasks::suit(copies * strips, threads)};
  }

  static i64 one_token_tasks(const Mlp& op, StreamTasks streams) {
    return streams.count() + strips_in(op.down.cols) - streams.units;
  }

  static Upcoming first_reads(const Team& team, const Mlp& op, i64 tokens) {
    const Upcoming adapter = first_adapter_reads(team, 1 + (op.gate_kind == kOwnGate),
                                                 [&](i64 i) -> const Linear& { return i ? op.gate : op.up; });
    if (adapter.streams) return adapter;
    if (tokens > 1) {
      const i64 strips = strips_in(op.down.cols), strip = team.first_task(strips);
      if (strip >= strips) return {};
      return strip_reads(op.gate_kind == kOwnGate ? op.gate : op.up, first_row_of(op, strip));
    }
    const StreamTasks streams = stream_tasks(op, team.shares());
    const i64 task = team.first_task(one_token_tasks(op, streams));
    if (task >= streams.count()) return {};
    return panels_of(op, streams.first_unit(task), streams.step(task), 0, 0).upcoming(op.up);
  }

  void run_one_token(StreamTasks streams, i64 task) const {
    task < streams.count() ? expand_streams(streams.first_unit(task), streams.step(task))
                           : run(streams.first_unit(task), {0, 1});
  }

  // A thread's last strip fetches what is `upcoming`.
  void run(i64 strip, TokenRange tokens, Upcoming* upcoming = nullptr) const {
    const i64 first = strip * kStrip, width = op.down.cols;
    const Gate gate = op.gate_kind;
    const int first_reader = gate == kOwnGate;
    // The second half of a packed gate and up projection may start inside a panel.
    const i64 skip = gate == kPackedGate ? width % kLanes : 0;
    const i64 first_row = first_row_of(op, strip),
              second_row = gate == kInterleavedGate ? first_row + (first_row + kStrip < op.up.rows) * kStrip
                           : gate == kPackedGate    ? width + first - skip
                                                    : first;
    const bool has_rest = skip && second_row + kStrip < op.up.rows;
    Strip strips[kSlots] = {multiplier.strip(up, first_reader, first_row, tokens.count)};
    if (gate != kNoGate) strips[1] = multiplier.strip(up, 0, second_row, tokens.count, 1);
    if (has_rest) strips[2] = multiplier.strip(up, 0, second_row + kStrip, tokens.count, 2);
    for (int i = 0; gate == kInterleavedGate && i < 2; ++i)
      strips[i].precede(op.up, first_row + (2 + i) * kStrip);
    for (int i = 0; upcoming && i <= (gate != kNoGate); ++i) strips[i].precede(*upcoming);
    up.each_batch(tokens, [&](TokenRange batch) LB_LAMBDA {
      alignas(64) Multiplier::Sums activated, factor, rest;
      if (!unrounded) down.input(0).fetch(batch.first, batch.count, strip);
      up.multiply(first_reader, strips[0], batch, activated);
      if (gate != kNoGate) up.multiply(0, strips[1], batch, factor);
      if (has_rest) up.multiply(0, strips[2], batch, rest);
      for (i64 at = 0; (skip || gate == kInterleavedGate) && at < batch.count * kStrip; at += kStrip) {
        if (!skip) deinterleave(activated + at, factor + at);
        if (skip) std::memmove(factor + at, factor + at + skip, (kStrip - skip) * sizeof(float));
        if (has_rest) std::memcpy(factor + at + kStrip - skip, rest + at, skip * sizeof(float));
      }
      finish({batch.count, batch.first, strip, 1, 0}, activated, gate == kNoGate ? nullptr : factor);
    });
  }

 private:
  static i64 first_row_of(const Mlp& op, i64 strip) {
    return (op.gate_kind == kInterleavedGate ? 2 : 1) * strip * kStrip;
  }

  // A gated strip of results comes from two strips of weights, and `matrix` says which. These are the panels
  // that hold one `half` of it, for the results' strips `strip`, `strip + step` and so on.
  static PanelStreams panels_of(const Mlp& op, i64 strip, i64 step, int matrix, int half) {
    const i64 second = op.gate_kind == kInterleavedGate ? kStrip
                       : op.gate_kind == kPackedGate    ? op.down.cols
                                                        : 0;
    return {(first_row_of(op, strip) + matrix * second) / kLanes + half, first_row_of(op, step) / kLanes};
  }

  // Does for one token what `run` does, on one strip of each stream.
  void expand_streams(i64 strip, i64 step) const {
    alignas(64) float outputs[2][kStreams * kStrip];
    const bool interleaved = op.gate_kind == kInterleavedGate;
    const int count = step ? kStreams : 1;
    for (int matrix = 0; matrix < (op.gate_kind == kNoGate ? 1 : 2); ++matrix) {
      for (int half = 0; half < 2; ++half) {
        float sums[kStreams * kLanes];
        up.one_token(op.gate_kind == kOwnGate ? matrix : 0, panels_of(op, strip, step, matrix, half), sums);
        for (int s = 0; s < count; ++s)
          store(outputs[matrix] + s * kStrip + half * kLanes, load(sums + s * kLanes));
      }
    }
    for (int s = 0; interleaved && s < count; ++s)
      deinterleave(outputs[0] + s * kStrip, outputs[1] + s * kStrip);
    const int activated = op.gate_kind == kOwnGate;
    finish({count, 0, strip, 0, step}, outputs[activated],
           op.gate_kind == kNoGate ? nullptr : outputs[!activated]);
  }

  // Of two strips in a row, the first gets the even numbers and the second the odd ones.
  static LB_INLINE void deinterleave(float* low, float* high) {
    const F a = load(low), b = load(low + kLanes), c = load(high), d = load(high + kLanes);
    store(low, evens(a, b));
    store(low + kLanes, evens(c, d));
    store(high, odds(a, b));
    store(high + kLanes, odds(c, d));
  }

  // Activates [count][32] numbers in place, multiplies them by `factor` if there is a gate, and rounds them.
  LB_NOINLINE void finish(const BlockRun& run, float* values, const float* factor) const {
    const i64 width = op.down.cols, count = run.count * kStrip;
    if (const float limit = float(op.limit), sharpness = float(op.sharpness); limit) {
      for (i64 at = 0; at < count; at += kLanes) {
        const F value = min(splat(limit), load(values + at));
        store(values + at,
              value * sigmoid(value * sharpness) * (clamp(load(factor + at), -limit, limit) + 1.f));
      }
    } else {
      const Activation activation = op.activation;
      for (i64 at = 0; at < count; at += kLanes) {
        const F value = activate(activation, load(values + at));
        store(values + at, factor ? value * load(factor + at) : value);
      }
    }
    const bool is_partial = (run.block + 1) * kStrip > width;
    for (i64 at = 0; (layer_inputs.data || is_partial || unrounded) && at < count; at += kLanes) {
      const i64 token = run.token + at / kStrip * run.token_step,
                column = (run.block + at / kStrip * run.block_step) * kStrip + at % kStrip;
      F value = load(values + at);
      if (layer_inputs.data)
        value = value * load(advance(layer_inputs, token * layer_input_stride), column, width);
      store(unrounded ? unrounded + token * strips_in(width) * kStrip + column : values + at,
            first_lanes(value, width - column, zeros()));
    }
    if (!unrounded) down.put_blocks(values, run);
  }
};

}  // namespace
}  // namespace lb
