// What both attention kernels know of one sequence: which of its tokens attend to which keys.
#pragma once

#include "cache.h"

namespace lb {
namespace {

// Stands in for the maximum of no scores, so that exp(score - maximum) is 0 for a masked one and never NaN.
constexpr float kNoScore = -3e38f;

// The query heads that share a KV head are handled together: a row is one of them at one token. Keys are
// counted from the oldest that any new token can see.
struct AttentionView {
  const Attention& op;
  const Sequence& sequence;
  const Mask& mask;
  i64 first_token;  // The token of key 0.
  i64 past, keys, group, rows;
  CacheView cache;
  // A head holds its query as it was projected, and then attention's output in its place.
  float* heads = nullptr;
  i64 token_stride = 0;

  AttentionView(const Attention& op, const Sequence& sequence, const KVState& state)
      : op(op),
        sequence(sequence),
        mask(op.cross ? sequence.cross_mask : sequence.mask),
        first_token(greater(greater(state.origin, out_of(state.window)), causal() ? out_of(op.window) : 0)),
        past(op.cross ? sequence.source_past : sequence.past - first_token),
        keys(past + (op.cross ? sequence.source_tokens : sequence.tokens)),
        group(op.heads / op.kv_heads),
        rows(sequence.tokens * group),
        cache(state, first_token) {}

  float* head(i64 token, i64 number) const {
    return heads + token * token_stride + number * (1 + op.gated) * op.head_dim;
  }

  Rotation rope_at(i64 token) const {
    return Rotation(op, has_rope() ? sequence.rotaries + op.rotary : nullptr, sequence.rotary_row + token);
  }

  // Calls body(row, token, head's number) on `count` rows, counted from `first_row`.
  template <class Body>
  LB_INLINE void each_row(i64 kv_head, i64 first_row, i64 count, Body body) const {
    for (i64 row = 0, token = first_row / group, member = first_row % group; row < count; ++row) {
      body(row, token, kv_head * group + member);
      if (++member == group) member = 0, ++token;
    }
  }

  // Writes [count][query_dim] queries: normed, turned, scaled and in the basis of the keys.
  LB_NOINLINE void prepare_queries(i64 kv_head, i64 first_row, i64 count, float* out) const {
    for (i64 row = first_row, end = first_row + count; row < end;) {
      const i64 token = row / group, last = lesser(end, (token + 1) * group);
      if (token + kAhead < sequence.tokens) fetch_token(token + kAhead, kv_head);
      const Rotation rope = rope_at(token);
      for (; row < last; ++row, out += cache.query_dim) {
        read_row(out, floats(head(token, kv_head * group + row - token * group)), op.head_dim);
        if (!op.qk_norm_spans_heads) normalize(out, op.head_dim, op.q_norm);
        rope.turn(out);
        cache.prepare(out, kv_head);
        for (i64 d = 0; d < cache.query_dim; d += kLanes) store(out + d, load(out + d) * float(op.scale));
      }
    }
  }

  // A row sees the keys from `first_key` to before `end_key`. A mask, when there is one, says it all.
  bool causal() const { return op.causal && !mask.entries.data; }
  i64 window() const { return op.cross || mask.entries.data ? 0 : op.window; }
  i64 own_key(i64 row) const { return past + row / group; }
  i64 first_key(i64 row) const { return window() ? greater(0, own_key(row) + 1 - window()) : 0; }
  i64 end_key(i64 row) const {
    return causal() ? own_key(row) + 1 : window() ? lesser(keys, own_key(row) + window()) : keys;
  }

  // Padding that was stored is hidden from every row. No key from `hiding_end` on is padding.
  i64 hiding_end() const { return op.cross || mask.entries.data ? 0 : sequence.visible_count - first_token; }
  bool is_hidden(i64 key) const { return key < hiding_end() && !sequence.visible[first_token + key]; }
  LB_INLINE F padding_at(i64 key) const {
    const Array visible{const_cast<u8*>(sequence.visible) + first_token, kBool};
    return first_lanes(load(visible, key, hiding_end()), hiding_end() - key, zeros());
  }

  Array mask_row(i64 kv_head, i64 row) const {
    const i64 head = kv_head * group + row % group;
    return advance(mask.entries, head * mask.head_stride + row / group * mask.token_stride);
  }

  // Sixteen keys' worth of a mask row, with minus infinity for the "lowest float" that additive masks use.
  LB_INLINE F mask_at(Array row, i64 key) const {
    F terms = load(row, key, keys);
    terms = if_less(terms, splat(row.dtype == kF16 ? -65000.f : -1e37f), splat(-kInfinity), terms);
    return key + kLanes <= keys ? terms : first_lanes(terms, keys - key, splat(-kInfinity));
  }

  LB_INLINE F capped(F scores) const {
    const float cap = float(op.softcap);
    return cap ? tanh(scores * (1 / cap)) * cap : scores;
  }

  // Turns `dim` weighted sums of values into a head of the output. A row that sees no key gives zeros.
  // The weights are relative to that of the score `top`.
  void finish(float* sums, float top, float total_weight, i64 token, i64 number) const {
    if (cache.rotated()) hadamard(sums, cache.dim);
    if (op.sinks.data) total_weight += std::exp(scalar(op.sinks, number) - top);
    const float gain = inverse(total_weight);
    const Array out = floats(head(token, number));
    for (i64 d = 0; d < op.head_dim; d += kLanes) store(out, d, op.head_dim, load(sums + d) * gain);
  }

 private:
  static constexpr i64 kAhead = 2;  // Queries are fetched this many tokens before they are prepared.

  bool has_rope() const { return op.rope && !op.cross && sequence.rotary_count; }

  LB_INLINE void fetch_token(i64 token, i64 kv_head) const {
    fetch_row(floats(head(token, kv_head * group)), group * (1 + op.gated) * op.head_dim);
    if (!has_rope()) return;
    const Rotary& rotary = sequence.rotaries[op.rotary];
    for (Array angles : {rotary.cos, rotary.sin})
      fetch_row(advance(angles, (sequence.rotary_row + token) * rotary.dim), rotary.dim);
  }

  // How many past tokens lie outside a window.
  i64 out_of(i64 window) const { return window ? greater(0, sequence.past - (window - 1)) : 0; }
};

// A masked score is minus infinity even if its key, a padding token's, was NaN.
LB_INLINE F masked(F scores, F mask) { return if_less(mask, splat(kNoScore), mask, scores + mask); }

}  // namespace
}  // namespace lb
