// An attention sublayer over a ragged batch.
//
// The work is a list of units: chunks of cross attention's source, chunks of tokens on their way to
// attention, slices of attention, and chunks on their way out. The matmuls take tokens whatever their
// sequence. Only the heads, which hold the queries and then attention's output, exist for all tokens at once.
// But if the norms of Q and K span ranks, all projections wait for one sum of their squares, and one more
// unit takes them on from there.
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
                    SequenceStart* starts, Arrivals* arrivals)
      : op_(op),
        frame_(frame),
        step_(step),
        q_width_(op.heads * op.head_dim),
        kv_width_(op.kv_heads * op.head_dim),
        heads_stride_(round_up((1 + op.gated) * q_width_, kStrip) + kLanes),
        kv_stride_(round_up(2 * kv_width_, kStrip) + kLanes),
        qkv_readers_(op.qkv, op.cross ? 1 : op.qkv_count),
        source_readers_(op.qkv + 1, op.cross ? 2 : 0),
        out_readers_(&op.out, 1),
        starts_(starts),
        arrivals_(arrivals) {
    i64 own_floats = q_width_, multiplies_per_task = 1;
    bool are_all_few = true;
    for (i64 s = 0; s < step.sequence_count; ++s) {
      if (starts) starts[s] = total_;
      const AttentionView view = view_of(s, nullptr);
      const ManyTokenAttention many(view);
      total_.token += view.sequence.tokens;
      total_.source += op.cross ? view.sequence.source_tokens : 0;
      total_.task += is_few(view) ? FewTokenAttention(view, nullptr).tasks() : many.tasks();
      total_.scratch = lesser(total_.scratch + scratch_floats(view), i64(1) << 56);
      own_floats = greater(
          own_floats, is_few(view) ? FewTokenAttention(view, nullptr).query_floats() : many.scratch_floats());
      are_all_few &= is_few(view);
      multiplies_per_task = greater(multiplies_per_task, many.multiplies_per_task());
      attention_multiplies_ += double(many.multiplies_per_task()) * double(many.tasks());
    }
    slice_ = arena.threads() * greater(4, kMultipliesPerSlice / multiplies_per_task);
    places_in_task_ = are_all_few && frame.chunks() == 1 && !op.qk_norm_spans_heads;
    allocate(arena, own_floats);
  }

  static Upcoming first_reads(const Team& team, const Attention& op, i64 tokens) {
    return lb::first_reads(team, op.qkv, op.cross ? 1 : op.qkv_count, tokens);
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
    i64 prepared = -1;
    team.each(lesser(slice_, total_.task - unit * slice_),
              [&](i64 task) { attend(unit * slice_ + task, prepared); });
  }

 private:
  static constexpr i64 kMultipliesPerSlice = i64(1) << 31;  // For each thread.

  void allocate(Arena& arena, i64 own_floats) {
    source_chunk_ = chunk_size(total_.source);
    const i64 longest = greater(frame_.chunk, source_chunk_);
    frame_.allocate(arena);
    qkv_readers_.allocate(arena, frame_.chunk);
    source_readers_.allocate(arena, source_chunk_);
    out_readers_.allocate(arena, frame_.chunk);
    const i64 source_width = op_.cross ? op_.qkv[1].cols : 0;
    multiplier_ = Multiplier(arena, greater(greater(op_.out.rows, q_width_), source_width));
    heads_ = arena.take<float>(total_.token * heads_stride_);
    arena.take<float>(kLanes);  // A vector that begins among the queries spills before its row of `kv_`.
    kv_ = arena.take<float>((norms_span_ranks() ? total_.token : longest) * kv_stride_);
    scratch_ = arena.take<float>(total_.scratch);
    own_ = arena.take_own<float>(own_floats);
  }

  bool norms_span_ranks() const { return op_.q_norm_width; }
  i64 source_chunks() const { return total_.source ? ceil_div(total_.source, source_chunk_) : 0; }
  i64 slices() const { return ceil_div(total_.task, slice_); }
  static bool is_few(const AttentionView& view) { return view.sequence.tokens <= kFewTokens; }

  // A sequence's scratch floats are its keys and values if it has no state, and then the partial sums of
  // few-token attention.
  static i64 key_floats(const AttentionView& view) {
    return view.sequence.states ? 0 : view.op.kv_heads * view.keys * view.cache.dim;
  }
  static i64 scratch_floats(const AttentionView& view) {
    const i64 partials = is_few(view) ? FewTokenAttention(view, nullptr).partial_floats() : 0;
    return 2 * key_floats(view) + partials;
  }

  AttentionView view_of(i64 s, float* scratch) const {
    const Sequence& sequence = step_.sequences[s];
    const i64 keys = op_.cross ? sequence.source_tokens : sequence.tokens;
    const KVState unsaved{nullptr, nullptr, kCacheF32, op_.kv_heads, op_.head_dim, keys, keys, 0,
                          0,       nullptr, 0};
    AttentionView view(op_, sequence, sequence.states ? sequence.states[op_.state] : unsaved);
    if (scratch && !sequence.states) {
      view.cache.keys = reinterpret_cast<u8*>(scratch);
      view.cache.values = view.cache.keys + key_floats(view) * sizeof(float);
    }
    return view;
  }

  struct Found {
    AttentionView view;
    SequenceStart start;
    i64 number;
  };

  Found find(i64 SequenceStart::* field, i64 number) const {
    const i64 s = find_sequence(starts_, step_.sequence_count, field, number);
    Found found{view_of(s, scratch_ + starts_[s].scratch), starts_[s], s};
    found.view.heads = heads_ + starts_[s].token * heads_stride_;
    found.view.token_stride = heads_stride_;
    return found;
  }

  void enter_source(Team& team, i64 first) const {
    const i64 count = lesser(source_chunk_, total_.source - first), cols = op_.qkv[1].cols;
    multiplier_.project_to(
        team, source_readers_, count,
        [&](i64 t) { source_readers_.put(t, advance(step_.source, (first + t) * cols)); }, floats(kv_),
        kv_stride_);
    team.each(count, [&](i64 t) {
      const Found found = find(&SequenceStart::source, first + t);
      place(found.view, first + t - found.start.source, kv_ + t * kv_stride_, 0, op_.kv_heads);
    });
  }

  void enter(Team& team, i64 first) const {
    const i64 count = lesser(frame_.chunk, total_.token - first);
    team.upcoming = lb::first_reads(team, &op_.out, 1, count);
    const i64 heads_stride = heads_stride_, kv_stride = kv_stride_, kv_from = (1 + op_.gated) * q_width_;
    float *const heads = heads_ + first * heads_stride, *const kv =
                                                            kv_ +
                                                            (norms_span_ranks() ? first * kv_stride : 0);
    auto emit = [=](i64 t, i64 column, i64 end, F sums) LB_LAMBDA {
      if (column < kv_from) store(floats(heads + t * heads_stride), column, lesser(end, kv_from), sums);
      if (lesser(end, column + kLanes) > kv_from)
        store(floats(kv + t * kv_stride), column - kv_from, end - kv_from, sums);
    };
    auto fetch = [=](i64 t, i64 column) LB_LAMBDA {
      column < kv_from ? fetch_strip(floats(heads), t * heads_stride + column)
                       : fetch_strip(floats(kv), t * kv_stride + column - kv_from);
    };
    multiplier_.project(
        team, qkv_readers_, count, [&](i64 t) { qkv_readers_.put(t, frame_.normed(first + t)); }, emit,
        fetch);
    if (norms_span_ranks()) return team.each(count, [&](i64 t) { leave_squares(first + t); });
    if (places_in_task_) return;
    team.each(count, [&](i64 t) {
      if (op_.qk_norm_spans_heads) normalize(heads + t * heads_stride, q_width_, op_.q_norm);
      if (has_own_keys()) place_token(first + t, kv + t * kv_stride);
    });
  }

  void leave_squares(i64 token) const {
    step_.partials[2 * token] = sum_of_squares(heads_ + token * heads_stride_, q_width_, zeros());
    step_.partials[2 * token + 1] = sum_of_squares(kv_ + token * kv_stride_, kv_width_, zeros());
  }

  void normalize_and_place(i64 token) const {
    float* keys = kv_ + token * kv_stride_;
    const float* squares = step_.partials + 2 * token;
    normalize_by(heads_ + token * heads_stride_, q_width_, op_.q_norm, zeros(),
                 squares[0] / float(op_.q_norm_width));
    normalize_by(keys, kv_width_, op_.k_norm, zeros(), squares[1] / float(op_.k_norm_width));
    place_token(token, keys);
  }

  bool has_own_keys() const { return !op_.cross && !op_.borrows; }

  void place_token(i64 token, float* keys) const {
    const Found found = find(&SequenceStart::token, token);
    place(found.view, token - found.start.token, keys, 0, op_.kv_heads);
  }

  // Turns one token's projections for `count` KV heads into its rows of the cache.
  void place(const AttentionView& view, i64 token, float* keys, i64 first_head, i64 count) const {
    const i64 dim = op_.head_dim, key = view.past + token;
    keys += first_head * dim;
    if (op_.qkv_count == 2) std::memcpy(keys + kv_width_, keys, count * dim * sizeof(float));
    if (op_.qk_norm_spans_heads && !norms_span_ranks()) normalize(keys, count * dim, op_.k_norm);
    const Rotation rope = view.rope_at(token);
    for (i64 head = first_head; head < first_head + count; ++head, keys += dim) {
      if (key + 1 < view.keys) view.cache.fetch(head, key + 1);
      if (!op_.qk_norm_spans_heads) normalize(keys, dim, op_.k_norm);
      normalize(keys + kv_width_, dim, op_.v_norm);
      rope.turn(keys);
      view.cache.write(head, key, keys, keys + kv_width_);
    }
  }

  // `prepared` says which sequence's and KV head's queries this thread holds from its last task.
  void attend(i64 task, i64& prepared) const {
    const auto [view, start, number] = find(&SequenceStart::task, task);
    task -= start.task;
    if (!is_few(view)) {
      prepared = -1;
      return ManyTokenAttention(view).run(task, own_);
    }
    const FewTokenAttention few(view, scratch_ + start.scratch + 2 * key_floats(view));
    const i64 kv_head = few.kv_head_of(task), first_head = number * op_.kv_heads;
    few.prefetch_first_rows(task);
    if (std::exchange(prepared, first_head + kv_head) != first_head + kv_head)
      view.prepare_queries(kv_head, 0, view.rows, own_);
    const TokenRange tokens = places_in_task_ && has_own_keys() ? few.new_tokens(task) : TokenRange{};
    for (i64 token = tokens.first; token < tokens.first + tokens.count; ++token)
      place(view, token, kv_ + (start.token + token) * kv_stride_, kv_head, 1);
    few.run(task, own_, arrivals_ + first_head);
  }

  void leave(Team& team, i64 first) const {
    const i64 count = lesser(frame_.chunk, total_.token - first), dim = op_.head_dim;
    frame_.project_and_add(team, multiplier_, out_readers_, first, count, [&](i64 t) {
      const float* heads = heads_ + (first + t) * heads_stride_;
      if (t + 1 < count) fetch_row(floats(heads + heads_stride_), (1 + op_.gated) * q_width_);
      for (i64 head = 0; op_.gated && head < op_.heads; ++head) {
        const Array outputs = floats(heads + 2 * head * dim), gates = advance(outputs, dim);
        for (i64 d = 0; d < dim; d += kLanes)
          store(floats(own_ + head * dim), d, dim, load(outputs, d, dim) * sigmoid(load(gates, d, dim)));
      }
      out_readers_.put(t, floats(op_.gated ? own_ : heads));
    });
  }

  const Attention& op_;
  SublayerFrame frame_;
  const Step& step_;
  i64 q_width_, kv_width_, heads_stride_, kv_stride_, source_chunk_, slice_;
  Readers qkv_readers_, source_readers_, out_readers_;
  Multiplier multiplier_;
  const SequenceStart* starts_;
  Arrivals* arrivals_;
  SequenceStart total_{};
  double attention_multiplies_ = 0;
  // With few tokens, the task that reads a new key writes it first, which saves a stage.
  bool places_in_task_;
  float *heads_, *kv_, *scratch_, *own_;
};

}  // namespace
}  // namespace lb
