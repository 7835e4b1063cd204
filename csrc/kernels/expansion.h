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
  i64 tokens;
  float* unrounded =
      nullptr;              // If given, it takes the results as [tokens][whole strips], and `down` does not.
  Array layer_inputs = {};  // The first token's.
  i64 layer_input_stride = 0;

  // One token reads the strips as equal streams, if they are whole panels of packed matrices.
  static i64 strips_per_stream(const Mlp& op, i64 tokens) {
    const bool is_dense = op.up.format == kDense || (op.gate_kind == kOwnGate && op.gate.format == kDense);
    return tokens > 1 || is_dense || (op.gate_kind == kPackedGate && op.down.cols % kLanes)
               ? 0
               : op.down.cols / kStrip / kStreams;
  }

  static i64 tasks(const Mlp& op, i64 tokens) {
    return strips_in(op.down.cols) - (kStreams - 1) * strips_per_stream(op, tokens);
  }

  void run(i64 task) const {
    const i64 part = strips_per_stream(op, tokens);
    task < part ? expand_streams(task, part) : expand(task + (kStreams - 1) * part);
  }

 private:
  // Does for one token what `expand` does, on one strip of each stream.
  void expand_streams(i64 strip, i64 part) const {
    float outputs[2][kStreams][kStrip];
    const bool interleaved = op.gate_kind == kInterleavedGate;
    for (int matrix = 0; matrix < (op.gate_kind == kNoGate ? 1 : 2); ++matrix) {
      const i64 first_panel = interleaved                   ? 4 * strip + 2 * matrix
                              : op.gate_kind == kPackedGate ? 2 * strip + matrix * op.down.cols / kLanes
                                                            : 2 * strip;
      for (int half = 0; half < 2; ++half) {
        float sums[kStreams * kLanes];
        up.one_token(op.gate_kind == kOwnGate ? matrix : 0,
                     {first_panel + half, (interleaved ? 4 : 2) * part}, sums);
        for (int s = 0; s < kStreams; ++s) store(outputs[matrix][s] + half * kLanes, load(sums + s * kLanes));
      }
    }
    const int activated = op.gate_kind == kOwnGate;
    for (int s = 0; s < kStreams; ++s) {
      if (interleaved) deinterleave(outputs[0][s], outputs[1][s]);
      finish(strip + s * part, outputs[activated][s],
             op.gate_kind == kNoGate ? nullptr : outputs[!activated][s]);
    }
  }

  void expand(i64 strip) const {
    const i64 first = strip * kStrip;
    if (op.gate_kind == kInterleavedGate) {
      float* low = multiplier.strip(up, 0, 2 * first, tokens);
      float* high =
          multiplier.strip(up, 0, 2 * first + (2 * first + kStrip < op.up.rows) * kStrip, tokens, 1);
      for (i64 at = 0; at < tokens * kStrip; at += kStrip) deinterleave(low + at, high + at);
      return finish(strip, low, high);
    }
    const float* activated = multiplier.strip(up, op.gate_kind == kOwnGate, first, tokens);
    const float* factor = op.gate_kind == kOwnGate      ? multiplier.strip(up, 0, first, tokens, 1)
                          : op.gate_kind == kPackedGate ? unaligned_strip(op.down.cols + first)
                                                        : nullptr;
    finish(strip, activated, factor);
  }

  // Of two strips in a row, the first gets the even numbers and the second the odd ones.
  static LB_INLINE void deinterleave(float* low, float* high) {
    const F a = load(low), b = load(low + kLanes), c = load(high), d = load(high + kLanes);
    store(low, evens(a, b));
    store(low + kLanes, evens(c, d));
    store(high, odds(a, b));
    store(high + kLanes, odds(c, d));
  }

  // Activates a strip, multiplies it by `factor` if there is a gate, and rounds it.
  void finish(i64 strip, const float* activated, const float* factor) const {
    const i64 first = strip * kStrip, width = op.down.cols;
    const Activation activation = op.activation;
    const float limit = float(op.limit), sharpness = float(op.sharpness);
    for (i64 t = 0; t < tokens; ++t) {
      auto half = [&](i64 at) LB_LAMBDA {
        F value = load(activated + t * kStrip + at);
        if (limit) {
          value = min(splat(limit), value);
          value = value * sigmoid(value * sharpness) *
                  (clamp(load(factor + t * kStrip + at), -limit, limit) + 1.f);
        } else {
          value = activate(activation, value);
          if (factor) value = value * load(factor + t * kStrip + at);
        }
        if (layer_inputs.data)
          value = value * load(advance(layer_inputs, t * layer_input_stride), first + at, width);
        return first + kStrip <= width ? value : first_lanes(value, width - first - at, zeros());
      };
      const F low = half(0), high = half(kLanes);
      if (unrounded) {
        float* at = unrounded + (t * strips_in(width) + strip) * kStrip;
        store(at, low);
        store(at + kLanes, high);
      } else {
        down.put_block(t, strip, low, high);
      }
    }
  }

  // The second half of a packed gate and up projection may start inside a panel.
  const float* unaligned_strip(i64 first) const {
    const i64 skip = first % kLanes, next = first - skip + kStrip;
    float* sums = multiplier.strip(up, 0, first - skip, tokens, 1);
    if (!skip) return sums;
    const float* rest = next < op.up.rows ? multiplier.strip(up, 0, next, tokens, 2) : sums;
    for (i64 at = 0; at < tokens * kStrip; at += kStrip) {
      std::memmove(sums + at, sums + at + skip, (kStrip - skip) * sizeof(float));
      std::memcpy(sums + at + kStrip - skip, rest + at, skip * sizeof(float));
    }
    return sums;
  }
};

}  // namespace
}  // namespace lb
