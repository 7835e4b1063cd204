// What both attention kernels share: who attends to which keys, and where queries and results lie.
#pragma once

#include "cache.h"

namespace lb {
namespace {

// Stands in for the maximum of no scores, so that exp(score - maximum) is 0 for a masked one and never NaN.
constexpr float kNoScore = -3e38f;

// The query heads that share a KV head are handled together: a row is one of them at one token.
struct Attention {
  const Block& block;
  const Call& call;
  CacheView cache;
  i64 keys, group, rows;
  float* queries = nullptr;  // [batch][kv_heads][rows][query_dim], scaled and in the basis of the keys

  Attention(const Block& block, const Call& call)
      : block(block),
        call(call),
        cache(call.cache, block),
        keys(call.cache.past + (block.cross ? call.source_tokens : call.tokens)),
        group(block.heads / block.kv_heads),
        rows(call.tokens * group) {}

  // A pair is a sequence and a KV head.
  i64 pairs() const { return call.batch * block.kv_heads; }
  float* query(i64 pair, i64 row) const { return queries + (pair * rows + row) * cache.query_dim; }
  i64 pair_of(i64 batch, i64 head) const { return batch * block.kv_heads + head / group; }
  i64 row_of(i64 token, i64 head) const { return token * group + head % group; }

  // A row sees the keys from `first_key` to before `end_key`. A mask, when there is one, says it all.
  bool causal() const { return call.causal && !call.mask.data; }
  i64 end_key(i64 row) const { return causal() ? cache.past + row / group + 1 : keys; }
  i64 first_key(i64 row) const {
    return causal() && block.window ? greater(0, end_key(row) - block.window) : 0;
  }

  Array mask_row(i64 pair, i64 row) const {
    const i64 batch = pair / block.kv_heads, head = pair % block.kv_heads * group + row % group;
    return advance(call.mask, batch * call.mask_batch_stride + head * call.mask_head_stride +
                                  row / group * call.mask_token_stride);
  }

  // Sixteen keys' worth of a mask row, with minus infinity for the "lowest float" that additive masks use.
  LB_INLINE F mask_at(Array row, i64 key) const {
    F mask = load(row, key, keys);
    mask = if_less(mask, splat(row.dtype == kF16 ? -65000.f : -1e37f), splat(-kInfinity), mask);
    return key + kLanes <= keys ? mask : first_lanes(mask, keys - key, splat(-kInfinity));
  }

  LB_INLINE F capped(F scores) const {
    const float cap = float(block.softcap);
    return cap ? tanh(scores * (1 / cap)) * cap : scores;
  }

  // Turns `dim` weighted sums of values into a head of the output. A row that sees no key gives zeros.
  void finish(float* sums, float total_weight, float* head) const {
    if (cache.rotated()) hadamard(sums, cache.dim);
    const float gain = inverse(total_weight);
    for (i64 d = 0; d < block.head_dim; d += kLanes)
      store(floats(head), d, block.head_dim, load(sums + d) * gain);
  }
};

// A masked score is minus infinity even if its key, a padding token's, was NaN.
LB_INLINE F masked(F scores, F mask) { return if_less(mask, splat(kNoScore), mask, scores + mask); }

}  // namespace
}  // namespace lb
