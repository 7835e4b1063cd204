// An attention sublayer over a ragged batch.
//
// The work is a list of units: chunks of cross attention's source, chunks of tokens on their way to
// attention, slices of attention, and chunks on their way out. The matmuls take tokens whatever their
// sequence. Only the queries and attention's output exist for all tokens at once. But if the norms of Q and K
// span ranks, all projections wait for one sum of their squares, and one more unit takes them on from there.
#pragma once

#include "attention_few.h"
#include "attention_many.h"
#include "sublayer.h"

namespace lb {
namespace {

class AttentionSublayer {
 public:
  // `starts` is this thread's room for one entry per sequence, or null while the arena only measures.
  AttentionSublayer(const Attention& op, SublayerFrame frame, Arena& arena, const Step& step,
                    SequenceStart* starts)
      : op_(op),
        frame_(frame),
        step_(step),
        q_width_(op.heads * op.head_dim),
        kv_width_(op.kv_heads * op.head_dim),
        qkv_stride_(round_up((1 + op.gated) * q_width_ + 2 * kv_width_, kStrip) + kLanes),
        qkv_readers_(op.qkv, op.cross ? 1 : op.qkv_count),
        source_readers_(op.qkv + 1, op.cross ? 2 : 0),
        out_readers_(&op.out, 1),
        starts_(starts) {
    i64 tile_floats = 0, multiplies_per_task = 1;
    for (i64 s = 0; s < step.sequence_count; ++s) {
      if (starts) starts[s] = total_;
      const AttentionView view = view_of(s, nullptr);
      const ManyTokenAttention many(view);
      total_.token += view.sequence.tokens;
      total_.source += op.cross ? view.sequence.source_tokens : 0;
      total_.task += is_few(view) ? FewTokenAttention(view, nullptr).tasks() : many.tasks();
      total_.scratch = lesser(total_.scratch + scratch_floats(view), i64(1) << 56);
      if (!is_few(view)) tile_floats = greater(tile_floats, many.scratch_floats());
      multiplies_per_task = greater(multiplies_per_task, many.multiplies_per_task());
      attention_multiplies_ += double(many.multiplies_per_task()) * double(many.tasks());
    }
    slice_ = arena.threads() * greater(4, kMultipliesPerSlice / multiplies_per_task);
    places_in_task_ = !op.cross && !op.qk_norm_spans_heads && !tile_floats && frame.chunks() == 1 &&
                      total_.task == step.sequence_count * op.kv_heads;
    allocate(arena, tile_floats);
  }

  static Upcoming first_reads(const Team& team, const Attention& op) {
    return lb::first_reads(team, op.qkv, op.cross ? 1 : op.qkv_count);
  }

  i64 units() const { return source_chunks() + 2 * frame_.chunks() + norms_span_ranks() + slices(); }
  RankSum rank_sum() const {
    return norms_span_ranks() ? RankSum{frame_.chunks(), 2 * total_.token} : RankSum{};
  }
  double multiplies() const {
    const double weights = 2. * double(q_width_ + kv_width_) * double(op_.out.rows);
    return weights * double(total_.token + total_.source) + attention_multiplies_;
  }

  void run(Team& team, i64 unit) const {
    if (unit < source_chunks()) return enter_source(team, unit * source_chunk_);
    unit -= source_chunks();
    if (unit < frame_.chunks()) return enter(team, unit * frame_.chunk);
    unit -= frame_.chunks() + norms_span_ranks();
    if (unit < 0) return team.each(total_.token, [&](i64 token) { normalize_and_place(token); });
    if (unit >= slices()) return leave(team, (unit - slices()) * frame_.chunk);
    team.each(lesser(slice_, total_.task - unit * slice_), [&](i64 task) { attend(unit * slice_ + task); });
  }

 private:
  static constexpr i64 kMultipliesPerSlice = i64(1) << 31;  // For each thread.

  void allocate(Arena& arena, i64 tile_floats) {
    source_chunk_ = chunk_size(total_.source);
    const i64 longest = greater(frame_.chunk, source_chunk_);
    frame_.allocate(arena);
    qkv_readers_.allocate(arena, frame_.chunk);
    source_readers_.allocate(arena, source_chunk_);
    out_readers_.allocate(arena, frame_.chunk);
    const i64 source_width = op_.cross ? op_.qkv[1].cols : 0;
    multiplier_ = Multiplier(arena, longest, greater(greater(op_.out.rows, q_width_), source_width));
    qkv_ = arena.take<float>((norms_span_ranks() ? total_.token : longest) * qkv_stride_);
    scratch_ = arena.take<float>(total_.scratch);
    output_ = arena.take<float>(tile_floats ? total_.token * q_width_ : 0);
    gates_ = arena.take<float>(op_.gated ? total_.token * q_width_ : 0);
    own_ = arena.take_own<float>(greater(tile_floats, q_width_));
  }

  bool norms_span_ranks() const { return op_.q_norm_width; }
  i64 source_chunks() const { return total_.source ? ceil_div(total_.source, source_chunk_) : 0; }
  i64 slices() const { return ceil_div(total_.task, slice_); }
  static bool is_few(const AttentionView& view) { return view.sequence.tokens <= kFewTokens; }

  // A sequence's scratch floats are its queries, then its keys and values if it has no state, and then the
  // partial sums of few-token attention.
  static i64 query_floats(const AttentionView& view) {
    return view.op.kv_heads * view.rows * view.cache.query_dim;
  }
  static i64 key_floats(const AttentionView& view) {
    return view.sequence.states ? 0 : view.op.kv_heads * view.keys * view.cache.dim;
  }
  static i64 scratch_floats(const AttentionView& view) {
    const i64 partials = is_few(view) ? FewTokenAttention(view, nullptr).partial_floats() : 0;
    return query_floats(view) + 2 * key_floats(view) + partials;
  }
  static FewTokenAttention few(const AttentionView& view) {
    return FewTokenAttention(view, view.queries + query_floats(view) + 2 * key_floats(view));
  }

  AttentionView view_of(i64 s, float* scratch) const {
    const Sequence& sequence = step_.sequences[s];
    const i64 keys = op_.cross ? sequence.source_tokens : sequence.tokens;
    const KVState unsaved{nullptr, nullptr, kCacheF32, op_.kv_heads, op_.head_dim, keys, keys, 0,
                          0,       nullptr, 0};
    AttentionView view(op_, sequence, sequence.states ? sequence.states[op_.state] : unsaved);
    view.queries = scratch;
    if (scratch && !sequence.states) {
      view.cache.keys = reinterpret_cast<u8*>(scratch + query_floats(view));
      view.cache.values = view.cache.keys + key_floats(view) * sizeof(float);
    }
    return view;
  }

  struct Found {
    AttentionView view;
    SequenceStart start;
  };

  Found find(i64 SequenceStart::* field, i64 number) const {
    const i64 s = find_sequence(starts_, step_.sequence_count, field, number);
    return {view_of(s, scratch_ + starts_[s].scratch), starts_[s]};
  }

  void enter_source(Team& team, i64 first) const {
    const i64 count = lesser(source_chunk_, total_.source - first), cols = op_.qkv[1].cols;
    multiplier_.project_to(
        team, source_readers_, count,
        [&](i64 t) { source_readers_.put(t, advance(step_.source, (first + t) * cols)); }, floats(qkv_),
        qkv_stride_);
    team.each(count, [&](i64 t) {
      const auto [view, start] = find(&SequenceStart::source, first + t);
      float* keys = qkv_ + t * qkv_stride_;
      normalize_keys_and_values(keys, op_.kv_heads);
      for (i64 head = 0; head < op_.kv_heads; ++head, keys += op_.head_dim)
        view.cache.write(head, view.past + first + t - start.source, keys, keys + kv_width_);
    });
  }

  void enter(Team& team, i64 first) const {
    const i64 count = lesser(frame_.chunk, total_.token - first);
    if (count == 1) team.upcoming = lb::first_reads(team, &op_.out, 1);
    multiplier_.project_to(
        team, qkv_readers_, count, [&](i64 t) { qkv_readers_.put(t, frame_.normed(first + t)); },
        floats(qkv_ + (norms_span_ranks() ? first * qkv_stride_ : 0)), qkv_stride_);
    if (norms_span_ranks()) return team.each(count, [&](i64 t) { leave_squares(first + t); });
    if (places_in_task_) return;
    team.each(count, [&](i64 t) {
      const auto [view, start] = find(&SequenceStart::token, first + t);
      place(view, start, first + t - start.token, qkv_ + t * qkv_stride_, 0, op_.kv_heads);
    });
  }

  void leave_squares(i64 token) const {
    const float* qkv = qkv_ + token * qkv_stride_;
    step_.partials[2 * token] = sum_of_squares(qkv, q_width_, zeros());
    step_.partials[2 * token + 1] = sum_of_squares(qkv + q_width_, kv_width_, zeros());
  }

  void normalize_and_place(i64 token) const {
    float* qkv = qkv_ + token * qkv_stride_;
    const float* squares = step_.partials + 2 * token;
    normalize_by(qkv, q_width_, op_.q_norm, zeros(), squares[0] / float(op_.q_norm_width));
    normalize_by(qkv + q_width_, kv_width_, op_.k_norm, zeros(), squares[1] / float(op_.k_norm_width));
    const auto [view, start] = find(&SequenceStart::token, token);
    place(view, start, token - start.token, qkv, 0, op_.kv_heads);
  }

  void normalize_heads(float* heads, i64 count, i64 stride, const Norm& norm) const {
    if (norms_span_ranks()) return;
    if (op_.qk_norm_spans_heads) return normalize(heads, count * op_.head_dim, norm);
    for (i64 head = 0; head < count; ++head) normalize(heads + head * stride, op_.head_dim, norm);
  }

  void normalize_keys_and_values(float* keys, i64 count) const {
    const i64 dim = op_.head_dim;
    if (op_.qkv_count == 2) std::memcpy(keys + kv_width_, keys, count * dim * sizeof(float));
    normalize_heads(keys, count, dim, op_.k_norm);
    for (i64 head = 0; head < count; ++head) normalize(keys + kv_width_ + head * dim, dim, op_.v_norm);
  }

  // Turns one token's projections for `count` KV heads into its queries and its rows of the cache.
  void place(const AttentionView& view, const SequenceStart& start, i64 token, float* qkv, i64 first_head,
             i64 count) const {
    const i64 dim = op_.head_dim, q_stride = (1 + op_.gated) * dim;
    const bool has_keys = !op_.cross && !op_.borrows;
    float *queries = qkv + first_head * view.group * q_stride,
          *keys = qkv + op_.heads * q_stride + first_head * dim;
    normalize_heads(queries, count * view.group, q_stride, op_.q_norm);
    if (has_keys) normalize_keys_and_values(keys, count);
    if (op_.rope && !op_.cross && view.sequence.rotary_count) {
      const Rotation rotation(op_, view.sequence.rotaries[op_.rotary], view.sequence.rotary_row + token);
      for (i64 head = 0; head < count * view.group; ++head) rotation.turn(queries + head * q_stride);
      for (i64 head = 0; has_keys && head < count; ++head) rotation.turn(keys + head * dim);
    }
    for (i64 head = first_head; head < first_head + count; ++head, keys += dim) {
      for (i64 member = 0; member < view.group; ++member, queries += q_stride) {
        float* query = view.query(head, token * view.group + member);
        view.cache.prepare(query, queries, head);
        for (i64 d = 0; d < view.cache.query_dim; d += kLanes)
          store(query + d, load(query + d) * float(op_.scale));
        if (op_.gated)
          std::memcpy(gates_ + (start.token + token) * q_width_ + (head * view.group + member) * dim,
                      queries + dim, dim * sizeof(float));
      }
      if (has_keys) view.cache.write(head, view.past + token, keys, keys + kv_width_);
    }
  }

  void attend(i64 task) const {
    const auto [view, start] = find(&SequenceStart::task, task);
    task -= start.task;
    if (!is_few(view)) return ManyTokenAttention(view).run(task, own_, output_ + start.token * q_width_);
    few(view).prefetch_first_rows(task);
    for (i64 token = 0; places_in_task_ && token < view.sequence.tokens; ++token)
      place(view, start, token, qkv_ + (start.token + token) * qkv_stride_, task, 1);
    few(view).run(task);
  }

  void leave(Team& team, i64 first) const {
    const i64 count = lesser(frame_.chunk, total_.token - first);
    frame_.project_and_add(team, multiplier_, out_readers_, first, count, [&](i64 t) {
      const auto [view, start] = find(&SequenceStart::token, first + t);
      if (is_few(view)) few(view).collect(first + t - start.token, own_);
      const Array heads = floats(is_few(view) ? own_ : output_ + (first + t) * q_width_);
      for (i64 i = 0; op_.gated && i < q_width_; i += kLanes)
        store(heads, i, q_width_,
              load(heads, i, q_width_) * sigmoid(load(floats(gates_ + (first + t) * q_width_), i, q_width_)));
      out_readers_.put(t, heads);
    });
  }

  const Attention& op_;
  SublayerFrame frame_;
  const Step& step_;
  i64 q_width_, kv_width_, qkv_stride_, source_chunk_, slice_;
  Readers qkv_readers_, source_readers_, out_readers_;
  Multiplier multiplier_;
  const SequenceStart* starts_;
  SequenceStart total_{};
  double attention_multiplies_ = 0;
  // While each KV head is a single task, that task does its own RoPE and cache write, which saves a stage.
  bool places_in_task_;
  float *qkv_, *scratch_, *output_, *gates_, *own_;
};

}  // namespace
}  // namespace lb
