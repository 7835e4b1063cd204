// One transformer layer, from its input to its output.
//
// The work is a list of steps: chunks of tokens on their way to attention (cross attention's source first),
// slices of attention, and chunks on their way out. Only queries and attention's output exist for all tokens.
#pragma once

#include "attention_few.h"
#include "attention_many.h"
#include "mlp.h"

namespace lb {
namespace {

class BlockRun {
 public:
  BlockRun(const Block& block, const Call& call, int threads)
      : block_(block),
        call_(call),
        threads_(threads),
        tokens_(call.batch * call.tokens),
        sources_(call.batch * call.source_tokens),
        chunk_(chunk_size(tokens_)),
        source_chunk_(chunk_size(sources_)),
        q_width_(block.heads * block.head_dim),
        kv_width_(block.kv_heads * block.head_dim),
        stride_(round_up(block.width, kLanes)),
        qkv_count_(block.cross ? 1 : int(block.qkv_count)),
        qkv_readers_(readers_of(block.qkv, qkv_count_)),
        source_readers_(readers_of(block.qkv + 1, sources_ ? 2 : 0)),
        out_readers_(readers_of(&block.out, 1)),
        mlp_(block, block.parallel ? qkv_readers_ : mlp_readers_, block.parallel ? qkv_count_ : 0),
        attention_(block, call),
        few_(attention_),
        many_(attention_) {}

  void allocate(Arena& arena) {
    qkv_readers_.allocate(arena, chunk_);
    source_readers_.allocate(arena, source_chunk_);
    out_readers_.allocate(arena, chunk_);
    mlp_readers_.allocate(arena, chunk_);
    mlp_.allocate(arena, chunk_);
    const i64 longest = greater(chunk_, source_chunk_), widest = greater(block_.width, q_width_);
    const i64 widest_input = greater(greater(widest, block_.down.cols), sources_ ? block_.qkv[1].cols : 0);
    multiplier_ = Multiplier(arena, threads_, longest, widest_input);
    row_ = PerThread(arena, threads_, (greater(widest, 2 * kRotaryRoom) + kLanes) * i64(sizeof(float)));
    qkv_ = arena.take<float>(longest * qkv_stride());
    branch_ = arena.take<float>(chunk_ * stride_);
    residual_ = arena.take<float>((block_.parallel ? tokens_ : chunk_) * stride_);

    CacheView& cache = attention_.cache;
    if (!call_.cache.keys) {
      cache.capacity = attention_.keys;
      cache.keys = arena.take<u8>(attention_.pairs() * cache.capacity * cache.key_bytes);
      cache.values = arena.take<u8>(attention_.pairs() * cache.capacity * cache.value_bytes);
    }
    attention_.queries = arena.take<float>(tokens_ * block_.heads * cache.query_dim);
    few() ? few_.allocate(arena) : many_.allocate(arena, threads_);
  }

  i64 steps() const { return source_steps() + 2 * chunks() + ceil_div(attention_tasks(), slice()); }
  bool is_short() const { return steps() <= 3; }

  void run(Team& team, i64 step) const {
    if (step < source_steps()) return enter_source(team, step * source_chunk_);
    step -= source_steps();
    if (step < chunks()) return enter(team, step * chunk_);
    step -= chunks();
    const i64 first = step * slice(), slices = ceil_div(attention_tasks(), slice());
    if (step >= slices) return leave(team, (step - slices) * chunk_);
    team.each(lesser(slice(), attention_tasks() - first),
              [&](i64 task) { few() ? few_.run(first + task) : many_.run(team, first + task); });
  }

 private:
  static constexpr i64 kRotaryRoom = kMaxHeadDim + kLanes;

  static Readers readers_of(const Linear* linears, int count) {
    Readers readers;
    for (int i = 0; i < count; ++i) readers.add(linears[i]);
    return readers;
  }

  bool few() const { return call_.tokens <= kFewTokens; }
  i64 chunks() const { return ceil_div(tokens_, chunk_); }
  i64 source_steps() const { return sources_ ? ceil_div(sources_, source_chunk_) : 0; }
  i64 qkv_stride() const { return round_up(q_width_ + 2 * kv_width_, kStrip) + kLanes; }
  i64 attention_tasks() const { return few() ? few_.tasks() : many_.tasks(); }
  // About 2^31 multiplications per thread.
  i64 slice() const {
    return few() ? few_.tasks() : threads_ * greater(4, (i64(1) << 31) / many_.multiplies_per_task());
  }
  Array input_row(i64 token) const { return advance(call_.input, token * block_.width); }

  void enter_source(Team& team, i64 first) const {
    const i64 count = lesser(source_chunk_, sources_ - first), cols = block_.qkv[1].cols;
    team.each(count, [&](i64 t) { source_readers_.put(t, advance(call_.source, (first + t) * cols)); });
    multiplier_.project(team, source_readers_, 2, count, floats(qkv_), qkv_stride());
    team.each(count, [&](i64 t) {
      float* keys = qkv_ + t * qkv_stride();
      place(keys, block_.kv_heads, block_.k_norm, nullptr);
      remember((first + t) / call_.source_tokens, (first + t) % call_.source_tokens, keys);
    });
  }

  void enter(Team& team, i64 first) const {
    const i64 count = lesser(chunk_, tokens_ - first);
    team.each(count, [&](i64 t) {
      float* row = row_.of<float>(team);
      read_row(row, input_row(first + t), block_.width);
      normalize(row, row, block_.width, block_.attention.pre_norm);
      qkv_readers_.put(t, floats(row));
    });
    multiplier_.project(team, qkv_readers_, qkv_count_, count, floats(qkv_), qkv_stride());
    team.each(count, [&](i64 t) { split_heads(team, first + t, qkv_ + t * qkv_stride()); });
    if (block_.parallel) mlp_.run(team, multiplier_, count, residual_ + first * stride_, stride_);
  }

  // One token's projections become its queries, and its rows of the cache.
  void split_heads(const Team& team, i64 index, float* qkv) const {
    const i64 batch = index / call_.tokens, token = index % call_.tokens;
    float* angles = call_.rotary_dim ? row_.of<float>(team) : nullptr;
    if (angles) {
      const i64 at = batch * call_.rotary_batch_stride + token * call_.rotary_dim;
      for (i64 d = 0; d < call_.rotary_dim + kLanes; d += kLanes) {
        store(angles + d, load(advance(call_.cos, at), d, call_.rotary_dim));
        store(angles + kRotaryRoom + d, load(advance(call_.sin, at), d, call_.rotary_dim));
      }
    }
    place(qkv, block_.heads, block_.q_norm, angles);
    const CacheView& cache = attention_.cache;
    for (i64 head = 0; head < block_.heads; ++head) {
      float* query = attention_.query(attention_.pair_of(batch, head), attention_.row_of(token, head));
      cache.prepare(query, qkv + head * block_.head_dim, head / attention_.group);
      for (i64 d = 0; d < cache.query_dim; d += kLanes)
        store(query + d, load(query + d) * float(block_.scale));
    }
    if (block_.cross) return;
    place(qkv + q_width_, block_.kv_heads, block_.k_norm, angles);
    remember(batch, token, qkv + q_width_);
  }

  // The norm and RoPE of queries or keys.
  void place(float* heads, i64 count, const Norm& norm, const float* angles) const {
    const i64 dim = block_.head_dim, span = block_.qk_norm_spans_heads ? count * dim : dim;
    if (norm.kind != kNoNorm)
      for (i64 at = 0; at < count * dim; at += span) normalize(heads + at, heads + at, span, norm);
    if (angles)
      for (i64 at = 0; at < count * dim; at += dim)
        rotate(heads + at, angles, angles + kRotaryRoom, call_.rotary_dim);
  }

  // The values follow the keys.
  void remember(i64 batch, i64 token, const float* keys) const {
    for (i64 head = 0; head < block_.kv_heads; ++head, keys += block_.head_dim)
      attention_.cache.write(batch, head, attention_.cache.past + token, keys, keys + kv_width_);
  }

  void leave(Team& team, i64 first) const {
    const i64 count = lesser(chunk_, tokens_ - first);
    float* row = row_.of<float>(team);
    team.each(count, [&](i64 t) {
      if (few()) few_.collect((first + t) / call_.tokens, (first + t) % call_.tokens, row);
      out_readers_.put(t, floats(few() ? row : many_.output(first + t)));
    });
    multiplier_.project(team, out_readers_, 1, count, floats(branch_), stride_);
    team.each(count, [&](i64 t) {
      float* sum = block_.parallel ? row : residual_ + t * stride_;
      add_branch(floats(sum), input_row(first + t), branch_ + t * stride_, block_.attention, 1);
      if (block_.parallel) return add_mlp(first + t, sum, residual_ + (first + t) * stride_);
      normalize(row, sum, block_.width, block_.mlp.pre_norm);
      mlp_readers_.put(t, floats(row));
    });
    if (block_.parallel) return;
    mlp_.run(team, multiplier_, count, branch_, stride_);
    team.each(count, [&](i64 t) { add_mlp(first + t, residual_ + t * stride_, branch_ + t * stride_); });
  }

  static float scalar(Array array, i64 index) { return sum_of(load(array, index, index + 1)); }

  void add_mlp(i64 token, const float* residual, float* update) const {
    const float gain = call_.mlp_row_scale.data ? scalar(call_.mlp_row_scale, token) : 1;
    add_branch(advance(call_.output, token * block_.width), floats(residual), update, block_.mlp, gain);
  }

  void add_branch(Array out, Array residual, float* update, const Branch& branch, float gain) const {
    const i64 width = block_.width;
    if (branch.post_norm.kind != kNoNorm) normalize(update, update, width, branch.post_norm);
    if (branch.scale_is_gate) gain *= std::tanh(scalar(branch.scale, 0));
    const bool per_channel = branch.scale.data && !branch.scale_is_gate;
    for (i64 i = 0; i < width; i += kLanes) {
      const F scale = per_channel ? load(branch.scale, i, width) * gain : splat(gain);
      store(out, i, width, fma(load(floats(update), i, width), scale, load(residual, i, width)));
    }
  }

  const Block& block_;
  const Call& call_;
  int threads_;
  i64 tokens_, sources_, chunk_, source_chunk_, q_width_, kv_width_, stride_;
  int qkv_count_;
  Readers qkv_readers_, source_readers_, out_readers_, mlp_readers_;
  Mlp mlp_;
  Attention attention_;
  FewTokenAttention few_;
  ManyTokenAttention many_;
  Multiplier multiplier_;
  PerThread row_;
  // `residual_` holds the stream after attention; in a parallel block, the MLP's output instead.
  float *qkv_ = nullptr, *branch_ = nullptr, *residual_ = nullptr;
};

inline i64 run_block(const Block& block, const Call& call, i64 step, int threads) {
  constexpr double kSecondsBetweenPauses = 0.2;
  BlockRun run(block, call, threads);
  if (!Arena::lay_out([&](Arena& arena) { run.allocate(arena); })) return kOutOfMemory;
  const i64 steps = run.steps();
  if (run.is_short()) {
    Team::run(threads, [&](Team& team) {
      for (i64 each = 0; each < steps; ++each) run.run(team, each);
    });
  } else {
    for (const double start = seconds_now(); step < steps;) {
      Team::run(threads, [&](Team& team) { run.run(team, step); });
      if (++step < steps && seconds_now() - start > kSecondsBetweenPauses) return step;
    }
  }
  Arena::trim();
  return kDone;
}

}  // namespace
}  // namespace lb
