// A block's MLP over one chunk of tokens. The gate, the activation and the rounding for the last projection
// all happen on a strip while it is in cache.
#pragma once

#include "linear.h"

namespace lb {
namespace {

class Mlp {
 public:
  // Joins `readers`, which already hold `first_reader` linears.
  Mlp(const Block& block, Readers& readers, int first_reader)
      : block_(block), readers_(readers), up_(first_reader), width_(block.down.cols) {
    readers.add(block.up);
    if (block.gate_kind == kOwnGate) readers.add(block.gate);
    down_.add(block.down);
  }

  void allocate(Arena& arena, i64 tokens) {
    down_.allocate(arena, tokens);
    unrounded_ = arena.take<float>(per_token() ? tokens * strips_in(width_) * kStrip : 0);
    one_token_ = arena.take<float>(2 * width_ + kStrip);
  }

  void run(Team& team, const Multiplier& multiplier, i64 tokens, float* out, i64 stride) const {
    const i64 strips = strips_in(width_);
    if (tokens == 1) {
      expand_one_token(team, multiplier);
    } else {
      team.each(strips, [&](i64 strip) { expand(team, multiplier, strip, tokens); });
    }
    if (per_token())
      team.each(tokens, [&](i64 t) { down_.put(t, floats(unrounded_ + t * strips * kStrip)); });
    multiplier.project(team, down_, 1, tokens, floats(out), stride);
  }

 private:
  bool per_token() const { return down_.input(0).kind() == Input::kPerToken; }

  // One token reads whole matrices at a time, and is activated afterwards.
  void expand_one_token(Team& team, const Multiplier& multiplier) const {
    const Gate gate = block_.gate_kind;
    multiplier.project(team, readers_, gate == kOwnGate ? 2 : 1, 1, floats(one_token_), 0, up_);
    const float *activated = one_token_ + (gate == kOwnGate ? width_ : 0),
                *factor = one_token_ + (gate == kOwnGate ? 0 : width_);
    team.each(strips_in(width_), [&](i64 strip) {
      finish(strip, 1, activated + strip * kStrip, gate == kNoGate ? nullptr : factor + strip * kStrip);
    });
  }

  void expand(Team& team, const Multiplier& multiplier, i64 strip, i64 tokens) const {
    const i64 first = strip * kStrip;
    const float* activated =
        multiplier.strip(team, readers_, up_ + (block_.gate_kind == kOwnGate), first, tokens);
    const float* factor =
        block_.gate_kind == kOwnGate      ? multiplier.strip(team, readers_, up_, first, tokens, 1)
        : block_.gate_kind == kPackedGate ? unaligned_strip(team, multiplier, width_ + first, tokens)
                                          : nullptr;
    finish(strip, tokens, activated, factor);
  }

  // A strip's activation, gate and rounding.
  void finish(i64 strip, i64 tokens, const float* activated, const float* factor) const {
    const i64 first = strip * kStrip;
    const Activation activation = block_.activation;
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
  const float* unaligned_strip(Team& team, const Multiplier& multiplier, i64 first, i64 tokens) const {
    const i64 skip = first % kLanes, next = first - skip + kStrip;
    float* sums = multiplier.strip(team, readers_, up_, first - skip, tokens, 1);
    if (!skip) return sums;
    const float* rest = next < block_.up.rows ? multiplier.strip(team, readers_, up_, next, tokens, 2) : sums;
    for (i64 at = 0; at < tokens * kStrip; at += kStrip) {
      std::memmove(sums + at, sums + at + skip, (kStrip - skip) * sizeof(float));
      std::memcpy(sums + at + kStrip - skip, rest + at, skip * sizeof(float));
    }
    return sums;
  }

  const Block& block_;
  const Readers& readers_;
  Readers down_;
  int up_;
  i64 width_;
  float *unrounded_ = nullptr, *one_token_ = nullptr;
};

}  // namespace
}  // namespace lb
